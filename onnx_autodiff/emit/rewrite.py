"""Replacing nodes by others that compute the same values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.edit import erase, graph_of, orphan
from onnx_autodiff.graph.marks import mark_as_ours
from onnx_autodiff.graph.scopes import is_used

# The value of each output, with None for one that nothing reads. None in place of them all keeps the node.
Replacement = Tensor | Sequence[Tensor | None] | None


def rewrite(
    model: ir.Model, nodes: Iterable[ir.Node], stage: str, replacement: Callable[[Call], Replacement]
) -> list[ir.Node]:
    """Replace `nodes`, which are in the order of their graphs, but keep their outputs. Returns the new nodes."""
    builders: dict[ir.Graph, Builder] = {}
    for node in nodes:
        graph = graph_of(node)
        builder = builders.get(graph) or builders.setdefault(graph, Builder(model, graph))
        with builder.working_for(node, stage, before=node):
            results = replacement(Call(node, model))
        if results is not None:
            _replace(node, [results] if isinstance(results, Tensor) else results, builder)
    return [node for builder in builders.values() for node in builder.placed if node.graph is not None]


def _replace(node: ir.Node, results: Sequence[Tensor | None], builder: Builder) -> None:
    for index, value in enumerate(node.outputs):
        result = results[index] if index < len(results) else None
        assert result is not None or not is_used(value), f"the replacement of {node.name} lacks output {index}"
        if result is not None and value.name:
            link = ir.Node("", "Identity", [result.value], outputs=[orphan(value)], name=node.name)
            link.metadata_props.update(node.metadata_props)
            mark_as_ours(link, node)
            builder.place([link])
    erase(node)
