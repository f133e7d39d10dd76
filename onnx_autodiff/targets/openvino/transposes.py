"""Keeping a Transpose from reading the result of an If or a Loop directly. OpenVINO's may then read other memory."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import all_nodes, behind, input_of, made_by, standard
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.onnxruntime.square_weights import read_a_copy


def copy_before_transposing(model: ir.Model) -> None:
    for node in filter(is_ours, standard(all_nodes(model), "Transpose")):
        if made_by(behind(x := input_of(node)), "If", "Loop") and facts_of(x).is_float:
            read_a_copy((node, 0))
