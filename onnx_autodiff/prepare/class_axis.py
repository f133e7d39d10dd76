"""Which axis of an output holds its classes: that of its Softmax, or the one that its last layer wrote."""

from __future__ import annotations

import functools
from collections.abc import Generator
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.graph.attributes import permutation
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.graph.traits import ELEMENTWISE, RESHAPES
from onnx_autodiff.graph.walks import each, memoized
from onnx_autodiff.prepare.logarithms import normalized
from onnx_autodiff.prepare.scores import Place, across_graphs
from onnx_autodiff.shapes.facts import facts_of

_CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv", "ConvInteger", "QLinearConv", "DeformConv")
_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits", "MatMulBnb4", "MatMulInteger", "QLinearMatMul", "FusedMatMul")
_FEWEST_IMAGE_AXES = 4


@dataclass(frozen=True)
class ClassAxis:
    """`axis` is None where it was lost on the way, as in a Reshape."""

    axis: int | None
    is_of_image: bool = False
    is_normalized: bool = False

    def chosen(self, rank: int | None) -> int | None:
        """None if the last axis would be a guess."""
        if self.axis is not None and (self.is_normalized or rank != 2):
            return -1 if rank and self.axis % rank == rank - 1 else self.axis
        is_doubtful = rank != 2 and rank != 1 and (self.is_of_image or (rank or 0) >= _FEWEST_IMAGE_AXES)
        return None if is_doubtful else -1


def class_axis_of(value: ir.Value, model: ir.Model) -> ClassAxis:
    return memoized(functools.partial(_find, model))((value, ()))


def _find(model: ir.Model, place: Place) -> Generator[Place, ClassAxis, ClassAxis]:
    (value, calls), node = place, place[0].producer()
    if origins := across_graphs(place, model):
        found = _agreed((yield from each(origins)))
        return found if facts_of(origins[0][0]).rank == facts_of(value).rank or found.axis == -1 else _lost(found)
    if node is None or not node.inputs or node.inputs[0] is None:
        return ClassAxis(None)
    if node.op_type in ("Softmax", "LogSoftmax"):
        return ClassAxis(node.attributes.get_int("axis", -1), is_normalized=True)
    if node.op_type in _CONVOLUTIONS or node.op_type in _PRODUCTS:
        return ClassAxis(1, is_of_image=True) if node.op_type in _CONVOLUTIONS else ClassAxis(-1)
    if operator_name(node) in ELEMENTWISE or node.op_type == "Concat":
        operands = [x for x in node.inputs if x is not None and facts_of(x).rank == facts_of(value).rank]
        found = _agreed((yield from each((x, calls) for x in operands)))
        return ClassAxis(shares[1], is_normalized=True) if (shares := normalized(node)) else found
    found = yield node.inputs[0], calls
    before, after = facts_of(node.inputs[0]).shape, facts_of(value).shape
    if found.axis is None:
        return found
    if node.op_type == "Transpose" and (perm := permutation(node, len(before or ()))):
        return replace(found, axis=perm.index(found.axis % len(perm)))
    if before and after:
        axis = found.axis % len(before)
        if axis == len(before) - 1 and before[-1] == after[-1]:
            return replace(found, axis=-1)
        if before[: axis + 1] == after[: axis + 1]:
            return replace(found, axis=axis)
    keeps_axes = node.op_type not in (*RESHAPES, "Einsum", "Transpose")
    return found if keeps_axes and facts_of(node.inputs[0]).rank == facts_of(value).rank else _lost(found)


def _agreed(candidates: list[ClassAxis]) -> ClassAxis:
    known = [found for found in candidates if found.axis is not None]
    is_of_image = any(found.is_of_image for found in candidates)
    axes = {found.axis for found in known}
    return ClassAxis(
        axes.pop() if len(axes) == 1 else None, is_of_image, bool(known) and all(f.is_normalized for f in known)
    )


def _lost(found: ClassAxis) -> ClassAxis:
    return ClassAxis(None, found.is_of_image)
