"""Kinks, ties and singular points: the gradient of the sum of `y`, and the same formula in PyTorch."""

from math import inf, log

import numpy as np
from onnx import helper

from tests.rules.case import Case


class Edge:
    """Each keyword is a setting, or a pair: the value of an input, and its gradient."""

    def __init__(self, text, pytorch, opset=21, **values):
        pairs = {name: pair for name, pair in values.items() if isinstance(pair, tuple)}
        self.case = Case(text, opset, **{name: values[name] for name in values.keys() - pairs.keys()})
        self.case.wrt = {name: np.asarray(value, np.float32) for name, (value, _) in pairs.items()}
        self.gradients = {name: np.asarray(gradient, np.float32) for name, (_, gradient) in pairs.items()}
        self.pytorch = pytorch

    def __repr__(self):
        return repr(self.case)

    def model(self):
        model = self.case.model()
        model.graph.node.append(helper.make_node("ReduceSum", ["y"], ["total"], keepdims=0))
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info("total", helper.TensorProto.FLOAT, []))
        return model


def empty(*shape):
    return np.zeros(shape), np.zeros(shape)


def unread(*shape):
    return np.ones(shape), np.zeros(shape)


FAR = [-1e30, -100, 100, 1e30]
ATTENDING = {
    "q": ([[[[1], [2]]]], [[[[0], [0]]]]),
    "k": ([[[[1], [1]]]], [[[[-1], [1]]]]),
    "v": ([[[[3], [5]]]], [[[[0.5], [0.5]]]]),
}
SDPA = "F.scaled_dot_product_attention(q, k, v, mask)"

EDGES = [
    Edge("y = Relu(x)", "x.relu()", x=([-1, 0, 1], [0, 0, 1])),
    Edge("y = Abs(x)", "x.abs()", x=([-1, 0, 1], [-1, 0, 1])),
    Edge("y = LeakyRelu<alpha = 0.25>(x)", "F.leaky_relu(x, 0.25)", x=([0], [0.25])),
    Edge("y = PRelu(x, a)", "F.prelu(x, a)", x=([0], [0.25]), a=([0.25], [0])),
    Edge("y = Elu<alpha = 0.5>(x)", "F.elu(x, 0.5)", x=([0, *FAR], [0.5, 0, 0, 1, 1])),
    Edge("y = Selu(x)", "F.selu(x)", x=([0], [1.7580993])),
    Edge("y = Celu<alpha = 0.5>(x)", "F.celu(x, 0.5)", x=([0, *FAR], [1, 0, 0, 1, 1])),
    Edge("y = ThresholdedRelu(x)", "F.threshold(x, 1, 0)", x=([1, 2], [0, 1])),
    Edge("y = Shrink<bias = 0.5>(x)", "F.softshrink(x)", x=([-0.5, 0.5, 1], [0, 0, 1])),
    Edge("y = HardSigmoid<alpha = 0.16666667>(x)", "F.hardsigmoid(x)", x=([-3, 0, 3], [0, 1 / 6, 0])),
    Edge("y = HardSwish(x)", "F.hardswish(x)", x=([-3, 3, *FAR], [0, 1, 0, 0, 1, 1])),
    Edge("y = Sigmoid(x)", "x.sigmoid()", x=([-inf, *FAR, inf], [0] * 6)),
    Edge("s = Sigmoid(x) y = Log(s)", "x.sigmoid().log()", x=([-16, 100], [1, 0])),
    Edge("y = Tanh(x)", "x.tanh()", x=([-inf, *FAR, inf], [0] * 6)),
    Edge("y = Softplus(x)", "F.softplus(x)", x=(FAR, [0, 0, 1, 1])),
    Edge("y = Mish(x)", "F.mish(x)", x=(FAR, [0, 0, 1, 1])),
    Edge("y = Gelu(x)", "F.gelu(x)", x=(FAR, [0, 0, 1, 1])),
    Edge('y = Gelu<approximate = "tanh">(x)', 'F.gelu(x, approximate="tanh")', x=([-100, 100], [0, 1])),
    Edge("y = Swish(x)", "F.silu(x)", opset=24, x=(FAR, [0, 0, 1, 1])),
    Edge("y = SwiGLU(a, b)", "F.silu(a) * b", opset=28, a=([0, 1], [1.5, 1.855341]), b=([3, 2], [0, 0.7310586])),
    Edge("y = Max(a, b)", "a.maximum(b)", a=([1, 2], [0.5, 1]), b=([1, 1], [0.5, 0])),
    Edge("y = Min(a, b)", "a.minimum(b)", a=([1, 2], [0.5, 1]), b=([1, inf], [0.5, 0])),
    Edge("y = ReduceMax(x)", "x.amax()", x=([2, -inf, 2], [0.5, 0, 0.5])),
    Edge("y = ReduceMin(x)", "x.amin()", x=([1, 1, 1, 1], [0.25] * 4)),
    Edge("y = MaxPool<kernel_shape = [3]>(x)", "F.max_pool1d(x, 3)", x=([[[1, 2, 2]]], [[[0, 1, 0]]])),
    Edge("y = GlobalMaxPool(x)", "F.adaptive_max_pool1d(x, 1)", x=([[[1, 2, 2]]], [[[0, 1, 0]]])),
    Edge(
        'y = ScatterElements<reduction = "max">(x, i, u)',
        'x.scatter_reduce(0, i, u, "amax")',
        x=([2, 1], [0.5, 1]),
        i=[0, 0],
        u=([2, 1], [0.5, 0]),
    ),
    Edge(
        'y = ScatterElements<reduction = "mul">(x, i, u)',
        'x.scatter_reduce(0, i, u, "prod")',
        x=([2, 1], [0, 1]),
        i=[0, 0],
        u=([0, 3], [6, 0]),
    ),
    Edge("y = Clip(x, low, high)", "x.clamp(0, 1)", x=([-1, 0, 1, 2], [0, 1, 1, 0]), low=0.0, high=1.0),
    Edge("y = Clip(x, low, high)", "x.clamp(low, high)", x=([-1, 0, 1, 2], [0, 1, 1, 0]), low=(0, 1), high=(1, 1)),
    Edge("y = Clip(x, low)", "x.clamp(min=0)", x=([-inf, 0, 1], [0, 1, 1]), low=0.0),
    Edge("y = ReduceL1(x)", "x.norm(1)", x=([0, 0], [0, 0])),
    Edge("y = ReduceL2(x)", "x.norm()", x=([0, 0], [0, 0])),
    Edge("s = Mul(x, x) t = ReduceSum(s) y = Sqrt(t)", "x.norm()", x=([0, 0], [0, 0])),
    Edge("a = Abs(x) s = Pow(a, p) t = ReduceSum(s) y = Pow(t, r)", "x.norm(4)", x=([0, 0], [0, 0]), p=4.0, r=0.25),
    Edge(
        "m = ReduceMean(x) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s) w = Mul(v, two) y = Sqrt(w)",
        "x.std()",
        x=([3, 3], [0, 0]),
        two=2.0,
    ),
    Edge("a = Abs(x) s = Pow(a, p) t = ReduceSum(s) y = Mul(t, t)", "x.norm(0.5)", x=([0, 4], [0, 1]), p=0.5),
    Edge("y = GlobalLpPool(x)", "x.norm(dim=2)", x=([[[0, 0]]], [[[0, 0]]])),
    Edge("y = ReduceProd(x)", "x.prod()", x=([2, 0, 3], [0, 6, 0])),
    Edge("y = ReduceProd(x)", "x.prod()", x=([2, 0, 3, 0], [0, 0, 0, 0])),
    Edge("y = CumProd(x, axis)", "x.cumprod(0)", opset=26, x=([2, 0, 3, 0, 5], [1, 8, 0, 0, 0]), axis=0),
    Edge("y = Pow(x, p)", "x**p", x=([0, 0, 0, 2], [0, 1, 0, 0]), p=([0, 1, 2, 0], [0, 0, 0, log(2)])),
    Edge("y = Pow(x, p)", "x**p", x=([-2, -2, -2, 0], [-32, -0.25, 0, inf]), p=[4.0, -1.0, 0.0, 0.5]),
    Edge("y = Sqrt(x)", "x.sqrt()", x=([0, 4], [inf, 0.25])),
    Edge("r = Relu(x) y = Sqrt(r)", "x.relu().sqrt()", x=([-1, 0, 4], [0, 0, 0.25])),
    Edge(
        "r = Relu(x) l = Log(r) y = Clip(l, low)",
        "x.relu().log().clamp(min=-100)",
        x=([-1, 0, 4], [0, 0, 0.25]),
        low=-100.0,
    ),
    Edge(
        "r = Relu(x) q = Reciprocal(r) y = Where(keep, q, x)",
        "x.relu().reciprocal().where(keep, x)",
        x=([-1, 2], [1, -0.25]),
        keep=[False, True],
    ),
    Edge("s = Softmax(x) y = Mul(s, w)", "x.softmax(0) * w", x=([0, -inf, 0], [-0.5, 0, 0.5]), w=[1.0, 2.0, 3.0]),
    Edge("l = LogSoftmax(x) y = Gather(l, i)", "x.log_softmax(0)[0]", x=([0, -inf, 0], [0.5, 0, -0.5]), i=0),
    Edge("y = ReduceLogSumExp(x)", "x.logsumexp(0)", x=([0, -inf, 0], [0.5, 0, 0.5])),
    Edge("y = Attention(q, k, v, mask)", SDPA, opset=23, mask=[[False] * 2, [True] * 2], **ATTENDING),
    Edge("y = Attention(q, k, v, mask)", SDPA, opset=25, mask=[[-inf, -inf], [0, 0]], **ATTENDING),
    Edge(
        "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) m = Add(s, mask) p = Softmax(m) "
        "bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, v)",
        SDPA,
        mask=[[-inf, -inf], [0, 0]],
        zero=0.0,
        **ATTENDING,
    ),
    Edge(
        'y = GridSample<padding_mode = "border", align_corners = 1>(x, grid)',
        'F.grid_sample(x, grid, padding_mode="border", align_corners=True)',
        x=([[[[1, 2, 4]]]], [[[[1, 1, 1]]]]),
        grid=([[[[-1, 0], [0, 0], [1, 0]]]], [[[[0, 0], [2, 0], [0, 0]]]]),
    ),
    Edge("y = LayerNormalization(x, w)", "F.layer_norm(x, [2], w)", x=([[3, 3]], [[0, 0]]), w=([1, 1], [0, 0])),
    Edge("y = LayerNormalization(x, w)", "F.layer_norm(x, [2], w)", x=empty(0, 2), w=unread(2)),
    Edge("y = MatMul(x, w)", "x @ w", x=empty(2, 0, 3), w=unread(3, 4)),
    Edge("y = MatMul(x, w)", "x @ w", x=empty(2, 0), w=empty(0, 4)),
    Edge("y = Conv(x, w, b)", "F.conv1d(x, w, b)", x=empty(0, 2, 5), w=unread(3, 2, 2), b=unread(3)),
    Edge("y = GridSample(x, g)", "F.grid_sample(x, g, align_corners=False)", x=empty(0, 2, 3, 3), g=empty(0, 1, 1, 2)),
    Edge("y = Mul(x, w)", "x * w", x=empty(0, 3), w=unread(1, 3)),
    Edge("y = Gather(x, i)", "x[i]", x=unread(3, 2), i=[]),
    Edge("y = Slice(x, start, end)", "x[2:1]", x=unread(3, 2), start=[2], end=[1]),
    Edge("y = Concat<axis = 0>(a, b)", "torch.cat([a, b])", a=empty(0, 1), b=([[5]], [[1]])),
    Edge("y = ReduceSum(x)", "x.sum()", x=empty(0, 3)),
    Edge("y = ReduceMean(x, axes)", "x.mean(1)", x=empty(0, 3), axes=[1]),
]
