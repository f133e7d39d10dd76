"""Writing small models as text, and running models on onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnx_autodiff.graph.proto import to_proto

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "models"


def parse(text, opset=21, ir_version=10, **weights):
    """A model from a graph in ONNX's text syntax, with functions in the domain `local` after it."""
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>\n{text}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def random(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def as_proto(model):
    if isinstance(model, Path):
        return onnx.load(model)
    return to_proto(model) if isinstance(model, ir.Model) else model


def session(model, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return ort.InferenceSession(str(model) if isinstance(model, Path) else as_proto(model).SerializeToString(), options)


def run(model, feeds=None, /, **more_feeds):
    """Every output, by name."""
    loaded = session(model)
    feeds = {k: v if isinstance(v, list) else np.asarray(v) for k, v in {**(feeds or {}), **more_feeds}.items()}
    return dict(zip((output.name for output in loaded.get_outputs()), loaded.run(None, feeds)))


def nodes(model):
    """Every node, also those in subgraphs and functions."""
    proto = as_proto(model)
    pending, found = [proto.graph, *proto.functions], []
    while pending:
        body = pending.pop(0)
        found += body.node
        pending += [attribute.g for node in body.node for attribute in node.attribute if attribute.HasField("g")]
    return found


def op_types(model):
    return [node.op_type for node in nodes(model)]


def input_names(model):
    return [value.name for value in as_proto(model).graph.input]


def output_names(model):
    return [value.name for value in as_proto(model).graph.output]


def linear(**options):
    """`y = tanh(x w + b)`. `w` is large enough to go to an external file."""
    text = "g (float[n, 16] x) => (float[n, 32] y) { p = MatMul(x, w)  z = Add(p, b)  y = Tanh(z) }"
    return parse(text, w=random(16, 32) / 4, b=random(32), **options)


def linear_gradients(x, y_grad):
    w, b = random(16, 32) / 4, random(32)
    z_grad = y_grad * (1 - np.tanh(x @ w + b) ** 2)
    return {"w_grad": x.T @ z_grad, "b_grad": z_grad.sum(0), "x_grad": z_grad @ w.T, "z_grad": z_grad}


def assert_is_gradient_of_linear(derived, expected=("w_grad", "b_grad"), **feeds):
    x, y_grad = random(3, 16), random(3, 32)
    results = run(derived, x=x, y_grad=y_grad, **feeds)
    assert set(results) == {"y", *expected}
    for name in expected:
        np.testing.assert_allclose(results[name], linear_gradients(x, y_grad)[name], rtol=1e-4, atol=1e-5, err_msg=name)


def write(model, path, data=None):
    """`data` names the external file for the weights."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=data is not None, location=data, convert_attribute=True)
    return path
