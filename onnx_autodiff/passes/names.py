"""Giving every node and value a name that is unique across all scopes."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.scopes import defined_in, graphs_in, roots, walk


def make_names_unique(model: ir.Model) -> None:
    """Inputs and outputs keep their names, then the outermost and first holder of each name."""
    for root in roots(model):
        nodes = list(walk(root))
        inner = [value for graph in (root, *graphs_in(nodes)) for value in defined_in(graph)]
        _rename(dict.fromkeys([*root.inputs, *root.outputs, *inner]))
        _rename(nodes)


def _rename(items: Iterable[ir.Value] | Iterable[ir.Node]) -> None:
    holders: dict[str, ir.Value | ir.Node] = {}
    others = [item for item in items if not item.name or holders.setdefault(item.name, item) is not item]
    names = Namespace(holders)
    for item in others:
        item.name = names.claim(item.name or (item.op_type if isinstance(item, ir.Node) else "value"))
