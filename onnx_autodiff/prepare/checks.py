"""Refusing the models whose faults show only once types and shapes are inferred."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.errors import FileError
from onnx_autodiff.graph.limits import MAX_COMPUTED_RANK
from onnx_autodiff.graph.schemas import schema_of
from onnx_autodiff.graph.scopes import all_nodes, operator_name
from onnx_autodiff.graph.screen import damaged
from onnx_autodiff.prepare.expand.registry import EXPANSIONS
from onnx_autodiff.shapes.facts import facts_of


def check_facts(model: ir.Model) -> None:
    for node in all_nodes(model):
        for value in node.outputs:
            if (rank := facts_of(value).rank or 0) > MAX_COMPUTED_RANK:
                raise FileError(f"'{value.name}' has rank {rank}, and the limit is {MAX_COMPUTED_RANK}. Merge axes.")
        for value in filter(None, node.inputs):
            if facts_of(value).dtype == ir.DataType.STRING and not _takes_text(node, model):
                raise damaged(f"{node.op_type} node '{node.name}' cannot compute with the strings in '{value.name}'")


def _takes_text(node: ir.Node, model: ir.Model) -> bool:
    if (schema := schema_of(node, model.opset_imports)) is None:
        return operator_name(node) not in EXPANSIONS
    return any("string" in name for formal in schema.inputs for name in formal.types)
