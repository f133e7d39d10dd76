"""The activations that are never worth keeping.

The gradients of a matrix product read its operands. In a transformer those are half of all that is kept, and most are
one quick step from a value that is kept anyway: a normalization, an activation function, or attention's weights.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from enum import Enum, auto

import onnx_ir as ir

from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.graph.scopes import behind, made_by, operator_name
from onnx_autodiff.graph.traits import VIEWS
from onnx_autodiff.recompute.sizes import typical_bytes

_PRODUCTS = frozenset(["MatMul", "Gemm", f"{PRIVATE_DOMAIN}.Attend"])
_SILU = f"{PRIVATE_DOMAIN}.SelfGated"
_QUICK = VIEWS | {
    *("Transpose", "Cast", "Add", "Sub", "Mul", "Div", "Where", "IsNaN", "Dropout", "Gelu", "Softmax", _SILU),
    *("LayerNormalization", "RMSNormalization", f"{PRIVATE_DOMAIN}.OverRootMeanSquare"),
}
_SMALLEST_BYTES = 1 << 18  # Below that, the added nodes cost more than the memory is worth.
_MOST_STEPS = 24
_LEAST_GAIN = 4


def large_operands(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """And the gates of gated MLPs, each of which comes with its Sigmoid."""
    operands = (
        value
        for node in nodes
        for value in node.inputs
        if value and (operator_name(node) in _PRODUCTS or (node.op_type == "Mul" and _is_gate(value)))
    )
    return [value for value in dict.fromkeys(operands) if value.producer() and typical_bytes(value) >= _SMALLEST_BYTES]


def _is_gate(value: ir.Value) -> bool:
    return made_by(behind(value), _SILU) is not None


class CheapValues:
    """`computed` values depend on the data. The `repeatable` ones may be computed again, and `saved` ones are kept."""

    def __init__(self, computed: Container[ir.Value], repeatable: Container[ir.Value], saved: Iterable[ir.Value]):
        self._computed, self._repeatable, self._kept = computed, repeatable, set(saved)

    def behind(self, operands: Iterable[ir.Value]) -> set[ir.Value]:
        """The values to drop, with the steps that lead to them."""
        dropped: set[ir.Value] = set()
        for operand in operands:
            steps, sources = self._recipe(operand)
            gain = sum(map(typical_bytes, steps & self._kept))
            # What several layers read, such as a mask, is kept once for them all.
            cost = sum(typical_bytes(value) / max(len(value.uses()), 1) for value in sources - self._kept)
            if gain > (1 if _is_gate(operand) else _LEAST_GAIN) * cost and len(steps) <= _MOST_STEPS:
                dropped |= steps
                self._kept -= steps
                self._kept |= sources
        return dropped

    def _recipe(self, operand: ir.Value) -> tuple[set[ir.Value], set[ir.Value]]:
        """The quick steps that end in `operand`, and the activations that they start from."""
        steps: set[ir.Value] = set()
        sources: set[ir.Value] = set()
        pending = [(operand, _Place.OPERAND)]
        while pending and len(steps) <= _MOST_STEPS:
            value, place = pending.pop()
            node = value.producer()
            if node is None or value in steps or value not in self._computed:
                continue
            if value in self._repeatable and self._is_step(value, node, place):
                steps.add(value)
                pending += [(x, place.before(node)) for x in node.inputs if x is not None]
            else:
                sources.add(value)
        return steps, sources

    def _is_step(self, value: ir.Value, node: ir.Node, place: _Place) -> bool:
        operator = operator_name(node)
        if place is _Place.GATE:
            return operator == "Sigmoid"
        if value in self._kept and place is not _Place.OPERAND:
            return operator in ("Softmax", _SILU)
        if operator == "MatMul":
            return place is _Place.SCORES and all(x in self._computed for x in node.inputs)
        return operator in _QUICK


class _Place(Enum):
    """Where in a recipe a value lies."""

    OPERAND = auto()  # It is the operand, or what that is a view of.
    SCORES = auto()  # It leads to a Softmax, so a product of queries and keys may make it.
    GATE = auto()  # A SiLU is made from it.
    OTHER = auto()

    def before(self, node: ir.Node) -> _Place:
        if self is _Place.GATE or operator_name(node) == _SILU:
            return _Place.GATE
        if node.op_type == "Softmax":
            return _Place.SCORES
        return self if node.op_type in VIEWS or (self is _Place.SCORES and node.op_type != "MatMul") else _Place.OTHER
