"""Ordering a graph so that onnxruntime frees activations early.

onnxruntime ignores the order of the file, except for the sinks, the nodes that nothing reads. It searches
depth first from each, the last sink first. With the last layer's gradient as the last sink, the backward pass
finishes one layer before it starts the next, which halves the peak memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnx_autodiff.graph.scopes import reads


def order_sinks(graph: ir.Graph, results: Mapping[ir.Value, ir.Value]) -> None:
    """`results` maps each new output to the forward value that it is the gradient of."""
    rank = {value: index for index, value in enumerate(in_order_of_use(graph, results.values()))}
    # The forward pass's own results come last, and so run first: they would otherwise hold its last layer throughout.
    others = [output for output in graph.outputs if output not in results] if results else []
    for output in [*sorted(results, key=lambda output: rank[results[output]]), *others]:
        sink = output.producer()
        if sink is not None and not any(value.uses() for value in sink.outputs):
            graph.append(sink)


def in_order_of_use(graph: ir.Graph, values: Iterable[ir.Value]) -> list[ir.Value]:
    first_use: dict[ir.Value, int] = {}
    for position, node in enumerate(graph):
        for value in reads(node):
            first_use.setdefault(value, position)
    return sorted(values, key=lambda value: first_use.get(value, 0))
