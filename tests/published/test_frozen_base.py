"""A quantized base stays quantized while gradients pass through it, as seen in the steps that onnxruntime runs."""

import json
import math
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from ml_dtypes import int4

import onnx_autodiff as ad
from tests.support.models import parse, random

LAYERS, WIDTH = 8, 64
WEIGHT = WIDTH * WIDTH

# The text of a layer from `x#` to `h#`, the shape and type of its levels `w#`, and the shape of its scales `s#`.
SQUARE = (WIDTH, WIDTH)
SIZES = f"K = {WIDTH}, N = {WIDTH}, block_size = 32"
FORMS = {
    "int8": ("d# = DequantizeLinear(w#, s#) h# = MatMul(x#, d#)", SQUARE, np.int8, [WIDTH]),
    "gemm": ("d# = DequantizeLinear<axis = 0>(w#, s#) h# = Gemm<transB = 1>(x#, d#)", SQUARE, np.int8, [WIDTH]),
    "transposed": ("d# = DequantizeLinear(w#, s#) t# = Transpose(d#) h# = MatMul(x#, t#)", SQUARE, np.int8, []),
    "int4": (
        "d# = DequantizeLinear<axis = 0, block_size = 32>(w#, s#) h# = MatMul(x#, d#)",
        SQUARE,
        int4,
        [2, WIDTH],
    ),
    "nbits": (f"h# = com.microsoft.MatMulNBits<{SIZES}>(x#, w#, s#)", (WIDTH, 2, 16), np.uint8, [WIDTH, 2]),
    "bnb4": (f"h# = com.microsoft.MatMulBnb4<{SIZES}, quant_type = 1>(x#, w#, s#)", [WEIGHT // 2], np.uint8, [128]),
    "dynamic": ("h# = com.microsoft.DynamicQuantizeMatMul(x#, w#, s#)", SQUARE, np.int8, [WIDTH]),
}


def stack(form):
    """Each layer has a small float branch beside its base, as an adapter would be."""
    layer, shape, dtype, scales = FORMS[form]
    text, stored, rng = "", {}, np.random.default_rng(0)
    for index in range(LAYERS):
        text += f" {layer} a# = Mul(x#, gain#) z# = Add(h#, a#) x{index + 1} = Tanh(z#)".replace("#", str(index))
        stored[f"w{index}"] = rng.integers(0, 8, shape).astype(dtype)
        stored[f"s{index}"] = np.asarray(rng.uniform(0.001, 0.002, scales), np.float32)
        stored[f"gain{index}"] = random(WIDTH, seed=index)
    return parse(f"g (float[N, {WIDTH}] x0) => (float[N, {WIDTH}] x{LAYERS}) {{ {text} }}", **stored)


def trace(model, folder):
    """The graph after onnxruntime's optimizer, and its nodes as they ran, each with the size of its float result."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 4
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.run(None, {value.name: random(2, WIDTH) for value in model.graph.input})
    graph = onnx.load(folder / "optimized.onnx").graph
    named = {f"{node.name}_kernel_time": node for node in graph.node}
    events = json.loads((folder / session.end_profiling()).read_text())
    steps = [(named[e["name"]], e["args"]["output_type_shape"][0]) for e in events if e["name"] in named]
    assert len(steps) == len(graph.node)
    return graph, [(node, math.prod(result.get("float", [0]))) for node, result in steps]


def most_floats_alive(steps):
    readers, alive, most = Counter(name for node, _ in steps for name in node.input), {}, 0
    for node, size in steps:
        alive[node.output[0]] = size if size >= WEIGHT // 2 else 0
        most = max(most, sum(alive.values()))
        readers.subtract(node.input)
        alive = {name: size for name, size in alive.items() if readers[name]}
    return most


@pytest.mark.parametrize("wrt", ["@weights", "x0"])
@pytest.mark.parametrize("form", FORMS)
def test_one_layer_at_a_time_is_dequantized(form, wrt, tmp_path):
    source = stack(form)
    graph, steps = trace(ad.grad(source, wrt=[wrt], straight_through=form == "dynamic"), tmp_path)
    large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) >= WEIGHT // 2]
    assert all(tensor.data_type != onnx.TensorProto.FLOAT for tensor in large)
    assert len(large) == LAYERS
    assert WEIGHT // 2 <= most_floats_alive(steps) <= 2 * WEIGHT  # A step holds its input and its result.
    assert not [node.name for node, size in steps if node.op_type == "Transpose" and size >= WEIGHT // 2]


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_verifies(form):
    ad.verify(stack(form), wrt=["x0"], straight_through=form == "dynamic").raise_for_failure()
