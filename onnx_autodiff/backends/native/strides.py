"""Reading a value where it was before its Transposes, in another order of axes."""

from __future__ import annotations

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


class View(NamedTuple):
    """For each of its axes, the one of `value` that it is."""

    value: ir.Value
    axes: Sequence[int]

    @classmethod
    def of(cls, value: ir.Value) -> View:
        return cls(value, range(facts_of(value).rank or 0))

    def permuted(self, perm: Sequence[int]) -> View:
        return View(self.value, [self.axes[axis] for axis in perm])

    @property
    def has_contiguous_matrices(self) -> bool:
        return (facts_of(self.value).rank or 0) - 1 in self.axes[-2:]


def order(axes: Sequence[int]) -> str:
    """As an `Order` of strides.c."""
    return f"(Order){{{{{', '.join(map(str, [*[NEW_AXIS] * MOST_AXES, *axes][-MOST_AXES:]))}}}}}"


def is_plain(value: ir.Value) -> bool:
    return has_port(value) and facts_of(value).dtype == ir.DataType.FLOAT


def untransposed(value: ir.Value, graph: ir.Graph | None) -> View:
    """Seen from `graph`. A Transpose stays if it is outside a loop, or if a product may write its result that way."""
    found = view = View.of(value)
    while (node := made_by(view.value, "Transpose", *VIEWS)) and is_plain(source := input_of(node)):
        is_transpose = operator_name(node) == "Transpose"
        places = permutation(node, facts_of(source).rank or 0) if is_transpose else _kept_axes(source, view.value)
        if places is None or node.graph is not graph or made_by(source, *PRODUCTS):
            break
        view = View(source, [axis if axis == NEW_AXIS else places[axis] for axis in view.axes])
        found = view if is_transpose else found
    return found


def _kept_axes(before: ir.Value, after: ir.Value) -> Sequence[int] | None:
    """Where each axis was, if the two differ only by leading axes of size 1."""
    old, new = (facts_of(value).shape or () for value in (before, after))
    if (1,) * (len(new) - len(old)) + old != (1,) * (len(old) - len(new)) + new:
        return None
    return [max(axis + len(old) - len(new), NEW_AXIS) for axis in range(len(new))]
