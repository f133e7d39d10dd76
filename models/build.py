"""Writes the example models: `python models/build.py [FOLDER]`.

Each is a graph in ONNX's text syntax, with a symbolic batch size and seeded random weights.
"""

import sys
from pathlib import Path

import numpy as np
import onnx


def model(graph: str, shapes: dict[str, tuple[int, ...]]) -> onnx.ModelProto:
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]>\n{graph}')
    generator = np.random.RandomState(0)  # NumPy promises that this generator's stream never changes.
    for name, shape in shapes.items():
        weight = generator.uniform(-0.5, 0.5, shape) + (1 if name.endswith("scale") else 0)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), name))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def mlp() -> onnx.ModelProto:
    graph = """
    mlp (float[batch, 4] x) => (float[batch, 3] y) {
        [fc1] linear = Gemm <transB = 1> (x, "fc1.weight", "fc1.bias")
        [relu] hidden = Relu (linear)
        [fc2] y = Gemm <transB = 1> (hidden, "fc2.weight", "fc2.bias")
    }"""
    return model(graph, {"fc1.weight": (16, 4), "fc1.bias": (16,), "fc2.weight": (3, 16), "fc2.bias": (3,)})


def field() -> onnx.ModelProto:
    """A smooth function of the plane, such as an energy or a temperature."""
    graph = """
    field (float[batch, 2] position) => (float[batch, 1] u) {
        [fc1] linear = Gemm <transB = 1> (position, "fc1.weight", "fc1.bias")
        [tanh] hidden = Tanh (linear)
        [fc2] u = Gemm <transB = 1> (hidden, "fc2.weight", "fc2.bias")
    }"""
    return model(graph, {"fc1.weight": (32, 2), "fc1.bias": (32,), "fc2.weight": (1, 32), "fc2.bias": (1,)})


def cnn() -> onnx.ModelProto:
    graph = """
    cnn (float[batch, 3, height, width] image) => (float[batch, 10] logits) {
        [conv1] edges = Conv <pads = [1, 1, 1, 1]> (image, "conv1.weight", "conv1.bias")
        [relu1] active = Relu (edges)
        [pool] pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        [conv2] parts = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (pooled, "conv2.weight", "conv2.bias")
        [relu2] features = Relu (parts)
        [average] means = GlobalAveragePool (features)
        [flatten] flat = Flatten (means)
        [head] logits = Gemm <transB = 1> (flat, "head.weight", "head.bias")
    }"""
    first = {"conv1.weight": (4, 3, 3, 3), "conv1.bias": (4,)}
    second = {"conv2.weight": (8, 4, 3, 3), "conv2.bias": (8,)}
    return model(graph, {**first, **second, "head.weight": (10, 8), "head.bias": (10,)})


def transformer() -> onnx.ModelProto:
    """An embedding, then one pre-norm block with two heads."""
    graph = """
    transformer (int64[batch, tokens] ids) => (float[batch, tokens, 16] y)
    <int64[4] by_head = {0, 0, 2, 24}, int64[3] joined = {0, 0, 16}, float temperature = {0.35355339}> {
        [embed] x = Gather ("embedding.weight", ids)

        [norm1] normed = LayerNormalization (x, "norm1.scale", "norm1.bias")
        [project] qkv = MatMul (normed, "attention.qkv")
        [heads] heads = Reshape (qkv, by_head)
        [heads_first] stacked = Transpose <perm = [0, 2, 1, 3]> (heads)
        [split] q, k, v = Split <axis = 3, num_outputs = 3> (stacked)
        [keys] keys = Transpose <perm = [0, 1, 3, 2]> (k)
        [scores] scores = MatMul (q, keys)
        [cool] cooled = Mul (scores, temperature)
        [softmax] attention = Softmax (cooled)
        [mix] mixed = MatMul (attention, v)
        [tokens_first] unstacked = Transpose <perm = [0, 2, 1, 3]> (mixed)
        [join] context = Reshape (unstacked, joined)
        [out] attended = MatMul (context, "attention.out")
        [residual1] h = Add (x, attended)

        [norm2] renormed = LayerNormalization (h, "norm2.scale", "norm2.bias")
        [up] wide = MatMul (renormed, "mlp.up")
        [gelu] gated = Gelu (wide)
        [down] narrow = MatMul (gated, "mlp.down")
        [residual2] y = Add (h, narrow)
    }"""
    norms = {f"norm{index}.{part}": (16,) for index in (1, 2) for part in ("scale", "bias")}
    matrices = {"attention.qkv": (16, 48), "attention.out": (16, 16), "mlp.up": (16, 32), "mlp.down": (32, 16)}
    return model(graph, {"embedding.weight": (50, 16), **norms, **matrices})


def branch() -> onnx.ModelProto:
    """The data chooses one of two experts."""
    graph = """
    branch (float[batch, 4] x) => (float[batch, 3] y) <float zero = {0}> {
        [shared] h = MatMul (x, "shared.weight")
        [mean] mean = ReduceMean <keepdims = 0> (x)
        [test] is_positive = Greater (mean, zero)
        [route] y = If (is_positive) <
            then_branch = first () => (float[batch, 3] first_y) {
                [tanh] squashed = Tanh (h)
                [first] first_y = MatMul (squashed, "first.weight")
            },
            else_branch = second () => (float[batch, 3] second_y) {
                [sigmoid] gated = Sigmoid (h)
                [second] second_y = MatMul (gated, "second.weight")
            }
        >
    }"""
    return model(graph, {"shared.weight": (4, 8), "first.weight": (8, 3), "second.weight": (8, 3)})


def loop() -> onnx.ModelProto:
    """A recurrent network, with one trip for each step of its input."""
    graph = """
    loop (float[steps, batch, 4] x, float[batch, 8] start) => (float[batch, 8] last, float[steps, batch, 8] states)
    <int64 first_axis = {0}, bool always = {1}> {
        [shape] sizes = Shape (x)
        [length] trips = Gather (sizes, first_axis)
        [recur] last, states = Loop (trips, always, start) <
            body = step (int64 t, bool go, float[batch, 8] h) => (bool again, float[batch, 8] next, float[batch, 8] row)
            {
                [go_on] again = Identity (go)
                [pick] x_t = Gather (x, t)
                [read] driven = Gemm (x_t, "input.weight", "input.bias")
                [remember] total = Gemm (h, "state.weight", driven)
                [tanh] next = Tanh (total)
                [emit] row = Identity (next)
            }
        >
    }"""
    return model(graph, {"input.weight": (4, 8), "input.bias": (8,), "state.weight": (8, 8)})


EXAMPLES = (mlp, field, cnn, transformer, branch, loop)

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    for example in EXAMPLES:
        onnx.save(example(), folder / f"{example.__name__}.onnx")
