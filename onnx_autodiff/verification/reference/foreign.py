"""Operators from outside the standard, which onnxruntime computes only in float32."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.schemas import schema_of
from onnx_autodiff.graph.scopes import all_nodes, operator_name
from onnx_autodiff.prepare.expand.registry import EXPANSIONS, expand


def expand_foreign(model: ir.Model) -> None:
    """Spell them out in standard operators. The engine uses the same expansions, so onnxruntime must confirm them."""
    tried: set[ir.Node] = set()
    while nodes := [node for node in all_nodes(model) if _is_expandable(node, model) and node not in tried]:
        tried.update(nodes)
        expand(model, nodes)


def _is_expandable(node: ir.Node, model: ir.Model) -> bool:
    name = operator_name(node)
    # onnxruntime keeps a few operators of its own, such as SimplifiedLayerNormalization, in the standard domain.
    return name in EXPANSIONS and (bool(node.domain) or schema_of(node, model.opset_imports) is None)
