"""Refusing the Loops of a second derivative that OpenVINO gets wrong, at times without an error."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.marks import TAPE, is_ours
from onnx_autodiff.graph.scopes import all_nodes, made_by, standard, subgraphs
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.target import TargetError, blockers_at


def refuse_taped_tangents(model: ir.Model) -> None:
    """In a Loop with a tape, it keeps the first size of a tangent that grows. Hiding that size does not help."""
    if loops := [loop for loop in standard(all_nodes(model), "Loop") if _tapes_a_growing_tangent(loop)]:
        reasons = dict.fromkeys(loops, "OpenVINO gets its second derivative wrong, since a value in it changes shape")
        raise TargetError(blockers_at(reasons, model, "Run this model on onnxruntime"), "OpenVINO")


def _tapes_a_growing_tangent(loop: ir.Node) -> bool:
    (body,) = subgraphs(loop)
    return any(TAPE in carry.meta for carry in body.inputs) and any(
        first is not None
        and is_ours(made_by(first, "ConstantOfShape"))
        and facts_of(first).shape != facts_of(carry).shape
        for first, carry in zip(loop.inputs[2:], body.inputs[2:])
    )
