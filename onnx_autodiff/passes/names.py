"""Giving every node and value a name that is unique across all scopes."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.scopes import defined_in, nested, roots, walk


def make_names_unique(model: ir.Model) -> None:
    """Inputs and outputs keep their names, then the outermost and first holder of each name."""
    for root in roots(model):
        values = [*root.inputs, *root.outputs, *(value for graph in nested(root) for value in defined_in(graph))]
        _rename(dict.fromkeys(values))
        _rename(walk(root))


def _rename(items: Iterable[ir.Value] | Iterable[ir.Node]) -> None:
    holders: dict[str, ir.Value | ir.Node] = {}
    others = [item for item in items if not item.name or holders.setdefault(item.name, item) is not item]
    names = Namespace(holders)
    for item in others:
        item.name = names.claim(item.name or (item.op_type if isinstance(item, ir.Node) else "value"))
