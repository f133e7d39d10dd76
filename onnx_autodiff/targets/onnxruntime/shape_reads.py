"""Reading each size from the first value that has it.

A Shape node keeps its input alive until it runs, and a backward pass runs it late. The first value
with a given size is usually an input of the model, which costs nothing to keep.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import operator_name, reads, roots, subgraphs
from onnx_autodiff.shapes.dims import Dim, Symbolic
from onnx_autodiff.shapes.facts import Kind, facts_of

Place = tuple[ir.Value, int]


def read_sizes_early(model: ir.Model) -> None:
    plans = {node: plan for root in roots(model) for node, plan in _plans(root, {})}

    def from_first_places(n: Call) -> Tensor:
        return vector(*(size if isinstance(size, int) else dim(Tensor(size[0]), size[1]) for size in plans[n.node]))

    rewrite(model, plans, "grad", from_first_places)


def _plans(graph: ir.Graph, outer: Mapping[Dim, Place]) -> Iterator[tuple[ir.Node, list[int | Place]]]:
    first = dict(outer)

    def note(value: ir.Value) -> None:
        facts = facts_of(value)
        for axis, size in enumerate((facts.shape or ()) if facts.kind is Kind.TENSOR and value.name else ()):
            if isinstance(size, Symbolic):
                first.setdefault(size, (value, axis))

    # An input counts from its first use. An unread one may have any size, and a forward pass must not need a seed.
    unread = set(graph.inputs)
    for node in graph:
        for value in (value for value in reads(node) if value in unread):
            unread.remove(value)
            note(value)
        if operator_name(node) == "Shape" and is_ours(node):
            sizes = facts_of(node.outputs[0]).items
            if sizes is not None and all(isinstance(size, int) or size in first for size in sizes):
                plan: list[int | Place] = [size if isinstance(size, int) else first[size] for size in sizes]
                if any(not isinstance(place, int) and place[0] is not node.inputs[0] for place in plan):
                    yield node, plan
        for subgraph in subgraphs(node):
            yield from _plans(subgraph, first)
        for value in node.outputs:
            note(value)
