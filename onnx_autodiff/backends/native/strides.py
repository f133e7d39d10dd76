"""Reading a value where it was before its Transposes and its scaling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.backends.native.kernel import MOST_AXES, has_port
from onnx_autodiff.graph.attributes import permutation
from onnx_autodiff.graph.scopes import input_of, made_by, operator_name
from onnx_autodiff.graph.traits import VIEWS
from onnx_autodiff.shapes.facts import facts_of

PRODUCTS = ("MatMul", "Gemm")
NEW_AXIS = -1
_LEAST_SCALE = 1e-3  # One further from 1 may be there to keep a product from overflowing.


class View(NamedTuple):
    """For each of its axes, the one of `value` that it is. Its elements are those of `value` times `scale`."""

    value: ir.Value
    axes: Sequence[int]
    scale: float = 1

    @classmethod
    def of(cls, value: ir.Value) -> View:
        return cls(value, range(facts_of(value).rank or 0))

    def permuted(self, perm: Sequence[int]) -> View:
        return self._replace(axes=[self.axes[axis] for axis in perm])

    @property
    def has_contiguous_matrices(self) -> bool:
        return (facts_of(self.value).rank or 0) - 1 in self.axes[-2:]


def order(axes: Sequence[int]) -> str:
    """As an `Order` of strides.c."""
    return f"(Order){{{{{', '.join(map(str, [*[NEW_AXIS] * MOST_AXES, *axes][-MOST_AXES:]))}}}}}"


def is_plain(value: ir.Value) -> bool:
    return has_port(value) and facts_of(value).dtype == ir.DataType.FLOAT


def untransposed(value: ir.Value, graph: ir.Graph | None, scales: bool = False) -> View:
    """Seen from `graph`. A Transpose stays if it is outside a loop, or if a product may write its result that way.

    If the reader `scales`, so that it can take in a Mul by a number, the same holds for that.
    """
    found = view = View.of(value)
    while (node := view.value.producer()) and node.graph is graph and (step := _undone(node)):
        if is_product(step.value) or (node.op_type == "Mul" and not scales):
            break
        axes = [axis if axis == NEW_AXIS else step.axes[axis] for axis in view.axes]
        view = View(step.value, axes, view.scale * step.scale)
        found = found if node.op_type in VIEWS else view
    return found


def as_scaled(node: ir.Node) -> View | None:
    """The result of a Mul by a known number."""
    if operator_name(node) == "Mul":
        for x, number in itertools.permutations((input_of(node), input_of(node, 1))):
            if is_plain(x) and facts_of(number).rank == 0 and (known := facts_of(number).numbers):
                return View.of(x)._replace(scale=known[0]) if _LEAST_SCALE < abs(known[0]) < 1 / _LEAST_SCALE else None
    return None


def is_product(value: ir.Value) -> bool:
    """Whether it is a matrix product, perhaps times a number."""
    scaled = (node := value.producer()) and as_scaled(node)
    return made_by(scaled.value if scaled else value, *PRODUCTS) is not None


def _undone(node: ir.Node) -> View | None:
    """The result of `node`, as a view of its input."""
    if (operator := operator_name(node)) not in ("Transpose", *VIEWS) or not is_plain(x := input_of(node)):
        return as_scaled(node)
    places = permutation(node, facts_of(x).rank or 0) if operator == "Transpose" else _kept_axes(x, node.outputs[0])
    return None if places is None else View(x, places)


def _kept_axes(before: ir.Value, after: ir.Value) -> Sequence[int] | None:
    """Where each axis was, if the two differ only by leading axes of size 1."""
    old, new = (facts_of(value).shape or () for value in (before, after))
    if (1,) * (len(new) - len(old)) + old != (1,) * (len(old) - len(new)) + new:
        return None
    return [max(axis + len(old) - len(new), NEW_AXIS) for axis in range(len(new))]
