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
