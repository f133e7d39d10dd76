"""Ordering a graph so that onnxruntime frees activations early.

onnxruntime searches depth first from each sink, a node that nothing reads, and takes the later in the file first, both
among sinks and among a node's producers. If it starts from the first layer's gradient, it runs the whole backward pass
before any other weight's gradient, and frees nothing until then. Putting the last layer's last in the file is not
enough, since a node that its optimizer replaces moves to the end. So the gradients are joined in one sink.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.scopes import reads
from onnx_autodiff.shapes.facts import Kind, facts_of

# With few gradients or only tiny ones, the join would cost more than it is likely to save, and the order must do.
_FEWEST_JOINED, _SMALLEST_JOINED = 8, 256


def join_sinks(model: ir.Model, results: Mapping[ir.Value, ir.Value]) -> None:
    """`results` maps each new output, which an Identity makes, to the forward value that it is the gradient of."""
    graph = model.graph
    shapes = {output: facts_of(output).static_shape for output in results if facts_of(output).kind is Kind.TENSOR}
    sizes = {output: math.prod(shape) for output, shape in shapes.items() if shape is not None and not output.uses()}
    rank = {value: index for index, value in enumerate(in_order_of_use(graph, results.values()))}
    if len(sizes) < _FEWEST_JOINED or max(sizes.values()) < _SMALLEST_JOINED:
        for output in sorted(results, key=lambda v: rank[results[v]]):
            copy = output.producer()
            for sink in filter(None, (copy and copy.inputs[0] and copy.inputs[0].producer(), copy)):
                if sink.graph is graph and all(reader is copy for v in sink.outputs for reader in v.consumers()):
                    graph.append(sink)
        return
    # The sink copies its gradient, and may compute it first. So that is a small one of the last layers'.
    smallest = min(sorted(sizes, key=lambda v: rank[results[v]])[-_FEWEST_JOINED // 2 :], key=sizes.__getitem__)
    sink = smallest.producer()
    assert sink is not None and sink.inputs[0] is not None
    joined = [sink.inputs[0] if v is smallest else v for v in sorted(shapes, key=lambda v: rank[results[v]])]
    # A loss comes last, and so runs first. It would otherwise hold the last layer throughout.
    losses = [v for v in graph.outputs if v not in results and facts_of(v).is_float and _is_scalar(v)]
    with Builder(model, graph).active() as builder:
        builder.work_for("schedule", "grad")
        sink.replace_input_with(0, after(Tensor(sink.inputs[0]), *map(Tensor, [*joined, *losses])).value)
    graph.append(sink)


def in_order_of_use(graph: ir.Graph, values: Iterable[ir.Value]) -> list[ir.Value]:
    first_use: dict[ir.Value, int] = {}
    for position, node in enumerate(graph):
        for value in reads(node):
            first_use.setdefault(value, position)
    return sorted(values, key=lambda value: first_use.get(value, 0))


def _is_scalar(value: ir.Value) -> bool:
    return facts_of(value).kind is Kind.TENSOR and facts_of(value).rank == 0
