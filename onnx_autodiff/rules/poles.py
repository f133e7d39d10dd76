"""Telling from how a value was made whether a root, a logarithm or a quotient of it may meet its pole at zero."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.shapes.facts import facts_of

_RESHAPES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Transpose")
_CUT_OFFS = ("Relu", "ThresholdedRelu", "Shrink", "HardSigmoid", "HardSwish", "Clip", "Max")


def is_steep_root(x: Tensor) -> bool:
    """Whether a root of `x` may have an infinite gradient. False for `variance + epsilon`, and for a norm."""
    return not _is_kept_positive(x.value) and not is_sum_of_powers(x)


def is_cut_off_at_zero(x: Tensor) -> bool:
    """As in `where(x > 0, log(relu(x)), 0)`, whose gradient is finite only because Relu drops the NaN."""
    return _maker(x.value)[0] in _CUT_OFFS and not _is_kept_positive(x.value)


def is_sum_of_powers(x: Tensor) -> bool:
    """Exporters spell `norm` and `std` as a root of such a sum, and PyTorch gives those a zero gradient at zero."""
    operator, inputs = _maker(x.value)
    while operator in ("Mul", "Div"):  # Bessel's correction
        operator, inputs = _maker(inputs[0])
    if operator not in ("ReduceSum", "ReduceMean"):
        return operator == "ReduceSumSquare"
    operator, inputs = _maker(inputs[0])
    if operator == "Pow":
        exponents = _numbers(inputs[1])
        return exponents == [2] or (_maker(inputs[0])[0] == "Abs" and min(exponents) > 1)
    return operator == "Mul" and inputs[0] is inputs[1]


def _is_kept_positive(value: ir.Value) -> bool:
    operator, inputs = _maker(value)
    floors = inputs if operator in ("Add", "Max") else inputs[1:2] if operator == "Clip" else []
    return any(min(_numbers(floor)) > 0 for floor in floors)


def _maker(value: ir.Value | None) -> tuple[str, list[ir.Value | None]]:
    """The operator that computed the numbers of `value`, and its inputs."""
    node = None if value is None else value.producer()
    while node is not None and operator_name(node) in _RESHAPES and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return ("", []) if node is None else (operator_name(node), list(node.inputs))


def _numbers(value: ir.Value | None) -> list[float]:
    """`[0]` unless they are known."""
    return (None if value is None else facts_of(value).numbers) or [0]
