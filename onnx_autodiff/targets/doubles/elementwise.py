"""Activations and special functions, to full precision, in the few functions that have float64 kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import add_up, along, arange, dim
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.prepare.logarithms import softplus
from onnx_autodiff.primitives.registry import Form
from onnx_autodiff.targets.opsets.elementwise import gelu

_SINGLE = ir.DataType.FLOAT
_ERF_IS_ONE, _ERF_SPREAD, _ERF_DEGREE = 6, 12, 30


def _erf(x: Tensor) -> Tensor:
    """`x` times a polynomial in `1 / (x² + spread)`. That has no kink, so it can be differentiated again."""
    x = op.Clip(x, -_ERF_IS_ONE, _ERF_IS_ONE)
    series = _erf_series()
    shift, scale = series.mapparms()
    t = scale / (x * x + _ERF_SPREAD) + shift
    first, *others = np.polynomial.chebyshev.cheb2poly(series.coef)[::-1].tolist()
    total: Tensor = t * first + others[0]
    return x * functools.reduce(lambda total, term: total * t + term, others[1:], total)


@functools.cache
def _erf_series() -> np.polynomial.Chebyshev:
    def quotient(inverse: float) -> float:
        x = math.sqrt(1 / inverse - _ERF_SPREAD)
        return math.erf(x) / x

    ends = [1 / (_ERF_IS_ONE**2 + _ERF_SPREAD), 1 / _ERF_SPREAD]
    fit = functools.partial(np.polynomial.Chebyshev.interpolate, deg=_ERF_DEGREE, domain=ends)
    rough = fit(np.vectorize(quotient))
    return rough + fit(lambda t: np.vectorize(quotient)(t) - rough(t))  # The first fit's rounding costs two digits.


def _angle(rise: Tensor, run: Tensor) -> Tensor:
    """From -π/2 to π/2. The float32 angle is so close that the tangent of what remains is that remainder."""
    rough = op.Atan((rise / run).cast(_SINGLE)).cast(rise.dtype)
    sin, cos = op.Sin(rough), op.Cos(rough)
    return rough + (rise * cos - run * sin) / (run * cos + rise * sin)


def _asinh(x: Tensor) -> Tensor:
    sign = op.Where(x < 0, -1, x * 0 + 1)  # The sum would cancel for a negative one.
    return sign * op.Log(x * sign + op.Sqrt(x * x + 1))


def _negative_part(x: Tensor, formula: Callable[[Tensor], Tensor]) -> Tensor:
    return op.Where(x > 0, x, formula(op.Where(x > 0, 0, x)))


def _hardmax(n: Call, x: Tensor) -> Tensor:
    axis = n.int("axis")
    return (op.ArgMax(x, axis=axis) == along(arange(dim(x, axis)), axis, x)).cast(x.dtype)


_FORMULAS: dict[str, Callable[[Call, Tensor], Tensor]] = {
    "Erf": lambda n, x: _erf(x),
    "Cos": lambda n, x: 1 - 2 * op.Sin(x / 2) * op.Sin(x / 2),
    "Tan": lambda n, x: op.Sin(x) / op.Cos(x),
    "Atan": lambda n, x: _angle(x, x * 0 + 1),
    "Asin": lambda n, x: _angle(x, op.Sqrt((1 - x) * (1 + x))),
    "Acos": lambda n, x: math.pi / 2 - op.Asin(x),
    "Cosh": lambda n, x: (op.Exp(x) + op.Exp(-x)) / 2,
    "Sinh": lambda n, x: op.Tanh(x) * op.Cosh(x),
    "Asinh": lambda n, x: _asinh(x),
    "Acosh": lambda n, x: op.Log(x + op.Sqrt((x - 1) * (x + 1))),
    "Atanh": lambda n, x: op.Log((1 + x) / (1 - x)) / 2,
    "LeakyRelu": lambda n, x: op.Where(x > 0, x, x * n.float("alpha")),
    "PRelu": lambda n, x: op.Where(x > 0, x, x * n.inputs[1]),
    "ThresholdedRelu": lambda n, x: op.Where(x > n.float("alpha"), x, 0),
    "Shrink": lambda n, x: op.Where(op.Abs(x) > n.float("lambd"), x - op.Sign(x) * n.float("bias"), 0),
    "Elu": lambda n, x: _negative_part(x, lambda z: (op.Exp(z) - 1) * n.float("alpha")),
    "Celu": lambda n, x: op.Elu(x / n.float("alpha")) * n.float("alpha"),
    "Selu": lambda n, x: op.Elu(x, alpha=n.float("alpha")) * n.float("gamma"),
    "HardSigmoid": lambda n, x: op.Clip(x * n.float("alpha") + n.float("beta"), 0, 1),
    "HardSwish": lambda n, x: x * op.Clip(x / 6 + 0.5, 0, 1),
    "Softplus": lambda n, x: softplus(x),
    "Softsign": lambda n, x: x / (op.Abs(x) + 1),
    "Mish": lambda n, x: x * op.Tanh(softplus(x)),
    "Swish": lambda n, x: x * op.Sigmoid(x * n.float("alpha")),
    "Mean": lambda n, x: add_up(n.inputs) / len(n.inputs),
    "Hardmax": _hardmax,
    "NonZero": lambda n, x: op.NonZero(x != 0),
}


def _by_formula(n: Call) -> Tensor:
    return _FORMULAS[n.node.op_type](n, n.inputs[0])


def _one_hot(n: Call) -> Tensor:
    indices, depth, values = n.inputs
    is_on = op.OneHot(indices.cast(ir.DataType.INT64), depth.cast(ir.DataType.INT64), [0, 1], axis=n.int("axis"))
    return op.Gather(values, is_on)


FORMS: dict[str, Form] = {**dict.fromkeys(_FORMULAS, _by_formula), "Gelu": gelu, "OneHot": _one_hot}
