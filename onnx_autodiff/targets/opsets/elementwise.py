"""Forms of the operators that work element by element."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import full, shape_of, widened
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Operator, Tensor, constant, op
from onnx_autodiff.targets.opsets.registry import before

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32

# With the opset that brought each.
_FORMULAS: dict[str, tuple[int, Callable[[Call, Tensor], Tensor]]] = {
    "Celu": (12, lambda n, x: n.float("alpha") * op.Elu(x / n.float("alpha"))),
    "HardSwish": (14, lambda n, x: x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)),
    "CastLike": (15, lambda n, x: x.cast(n.inputs[1].dtype)),
    "Bernoulli": (15, lambda n, x: (_uniform_like(n, x) < x.cast(FLOAT)).cast(n.output.dtype)),
    "Mish": (18, lambda n, x: x * op.Tanh(op.Softplus(x))),
    "Swish": (24, lambda n, x: x * op.Sigmoid(x * n.float("alpha"))),
}


def _by_formula(n: Call) -> Tensor:
    return _FORMULAS[n.node.op_type][1](n, n.inputs[0])


for _operator, (_opset, _) in _FORMULAS.items():
    before(_opset, _operator)(_by_formula)


@before(20, "Gelu")
def gelu(n: Call) -> Tensor:
    """In the order that exporters write, which runtimes fuse again."""
    (x,) = n.inputs
    if n.string("approximate") == "tanh":
        return x * 0.5 * (op.Tanh((x + op.Pow(x, constant(3, x.dtype)) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5


@before(12, "GreaterOrEqual", "LessOrEqual")
def inclusive_comparison(n: Call) -> Tensor:
    """The negated comparison would hold for NaN."""
    a, b = n.inputs if n.node.op_type == "GreaterOrEqual" else n.inputs[::-1]
    return (a > b) | op.Equal(a, b) if a.facts.is_float else ~(a < b)


@before(12, "Max", "Min")
def extreme_of_integers(n: Call) -> Tensor | None:
    beats = operator.gt if n.node.op_type == "Max" else operator.lt
    return None if n.output.facts.is_float else functools.reduce(lambda a, b: op.Where(beats(b, a), b, a), n.inputs)


@before(12, "Clip")
def clip_in_other_types(n: Call) -> Tensor | None:
    """The standard had no integers, and onnxruntime has no float64 there."""
    if n.output.dtype == ir.DataType.DOUBLE and len(n.inputs) == 1:
        return op.Min(n.inputs[0], math.inf)  # Still a copy
    return None if n.output.dtype in (FLOAT, ir.DataType.FLOAT16) else clip_by_extremes(n)


def clip_by_extremes(n: Call) -> Tensor:
    x, low, high = n.inputs[0], n.optional(1), n.optional(2)
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@before(14, "Relu")
def relu_of_integers(n: Call) -> Tensor | None:
    return None if n.output.facts.is_float else op.Max(n.inputs[0], 0)


@before(12, "Pow")
def power_in_one_type(n: Call) -> Tensor | None:
    base, exponent = n.inputs
    if not base.facts.is_float or exponent.dtype == base.dtype:
        return None
    wide = widened(base)  # Half precision would round an odd exponent to an even one.
    return op.Pow(wide, exponent.cast(wide.dtype)).cast(base.dtype)


@before(14, "Add", "Sub", "Mul", "Div")
def short_integers_in_32_bits(n: Call) -> Tensor | None:
    if not n.output.dtype.is_integer() or n.output.dtype.bitwidth >= 32:
        return None
    return Operator(n.node.op_type)(*(x.cast(INT32) for x in n.inputs)).cast(n.output.dtype)


@before(12, "Dropout")
def dropout(n: Call) -> list[Tensor]:
    """It had no training mode, and no defined mask."""
    x, ratio, training = n.inputs[0], n.optional(1), n.optional(2)
    if training is None or training.numbers == [False]:
        return [x, full(shape_of(x), True, ir.DataType.BOOL)]
    rate = training.cast(FLOAT) * (constant(0.5) if ratio is None else ratio.cast(FLOAT))
    kept = _uniform_like(n, x) >= rate
    return [x * kept.cast(x.dtype) / (1 - rate).cast(x.dtype), kept]


def _uniform_like(n: Call, x: Tensor) -> Tensor:
    return op.RandomUniformLike(x, dtype=FLOAT, seed=n.float("seed") if n.has("seed") else None)
