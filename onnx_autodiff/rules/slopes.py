"""Where each operator's slope can be infinite, and where it can be exactly zero."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

import onnx_ir as ir

from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.graph.scopes import input_of, operator_name
from onnx_autodiff.graph.traits import ELEMENTWISE, PICKING, REARRANGING
from onnx_autodiff.primitives.straight_through import STRAIGHT_THROUGH
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.shapes.signs import Sign, exponents, has_epsilon, is_sum_of_powers


class Growth(Enum):
    """How a node's result or slope leaves the finite numbers. What saturates after it must fall off faster."""

    ROOT = auto()  # Only the slope does.
    LOGARITHM = auto()
    POLE = auto()
    OVERFLOW = auto()  # The true result is finite, or there is none.


_PRIVATE = f"{PRIVATE_DOMAIN}."

# Elementwise, and exactly flat for some inputs
GATES = frozenset(["Where", "Relu", "ThresholdedRelu", "Shrink", "HardSigmoid", "HardSwish", "Clip", "Max", "Min"])
# Elementwise, with a slope that fades far from zero. The second kind has it for the input at this position.
FADING_EXPONENTIALLY = frozenset(["Exp", "Sigmoid", "Tanh", "Erf", "Softplus", "Elu", "Selu", "Celu"])
FADING_AS_A_POWER = {"Reciprocal": 0, "Div": 1, "Atan": 0, "Softsign": 0, "Pow": 0}
# The slope is computed from the inputs, and so is not finite where they are not.
CURVED = ELEMENTWISE - GATES - {"Identity", "Neg", "Add", "Sum", "Mean", "Sub", "LeakyRelu"}

# They hand a gradient on from element to element, times a positive number at most.
ROUTING = frozenset(
    [
        *(REARRANGING - {"Identity"}),
        *("Concat", "ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool", "CumSum"),
        *(f"{_PRIVATE}SumTo", STRAIGHT_THROUGH),
    ]
)
# The same, but to some elements only.
SELECTING = PICKING | {
    *("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "TopK", "Trilu", "Pad", "Dropout"),
    *("ScatterElements", "ScatterND", *(_PRIVATE + name for name in ("ScatterAdd", "Unslice", "Pack", "Unpack"))),
}
# By operator, the inputs from which a model drops elements that it knows may be NaN.
HIDING = {"Where": (1, 2), "Compress": (0,), "GatherND": (0,)}

# Each element of a gradient comes from one row of the output.
ROW_BY_ROW = frozenset(
    [
        *("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization", "LpNormalization"),
        *("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd", "ReduceLogSum", "ReduceLogSumExp"),
        *(f"{_PRIVATE}OverRootMeanSquare", f"{_PRIVATE}SelfGated"),
    ]
)
# A gradient sums over rows, and an input that is not finite always shows in the output.
SUMMING_ROWS = frozenset(
    [
        "MatMul",
        "Gemm",
        "Einsum",
        "Conv",
        "ConvTranspose",
        "BatchNormalization",
        "InstanceNormalization",
        "GroupNormalization",
    ]
)

_ALWAYS = {
    **dict.fromkeys(("Exp", "Sinh", "Cosh"), Growth.OVERFLOW),
    **dict.fromkeys(("Asin", "Acos", "Acosh"), Growth.ROOT),
    "Atanh": Growth.LOGARITHM,
}
_AT_ZERO = {
    **dict.fromkeys(("Log", "ReduceLogSum"), Growth.LOGARITHM),
    **dict.fromkeys(("Div", "Mod", "Reciprocal"), Growth.POLE),
    **dict.fromkeys(("Sqrt", "Pow"), Growth.ROOT),
}


def growth(node: ir.Node, sign: Callable[[ir.Value], Sign]) -> Growth | None:
    """None if finite inputs give a finite result and slope."""
    if (operator := operator_name(node)) not in _AT_ZERO:
        return _ALWAYS.get(operator)
    x, kind = input_of(node, operator in ("Div", "Mod")), _AT_ZERO[operator]
    powers = exponents(node) if operator == "Pow" else [0.5]
    if powers is None:
        return Growth.OVERFLOW if sign(x) is Sign.CLEAR else kind
    is_polynomial = all(p >= 0 and p % 1 == 0 for p in powers)
    if is_polynomial or sign(x) is Sign.CLEAR or (kind is Growth.POLE and all(facts_of(x).numbers or [0])):
        return None
    if min(powers) < 0:
        kind = Growth.POLE
    if kind is not Growth.ROOT:
        return Growth.OVERFLOW if sign(x) is Sign.POSITIVE else kind
    if len(powers) == 1 and powers[0] < 1 and is_sum_of_powers(x):
        return None
    return Growth.OVERFLOW if has_epsilon(x) or min(powers) > 1 else kind
