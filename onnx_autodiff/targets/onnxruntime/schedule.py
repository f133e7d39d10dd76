"""Ordering a graph so that onnxruntime frees activations early.

onnxruntime searches depth first from each sink, a node that nothing reads, and takes the later in the file first, both
among sinks and among a node's producers. If it starts from the first layer's gradient, it runs the whole backward pass
before any other weight's gradient, and frees nothing until then. Putting the last layer's last in the file is not
enough, since a node that its optimizer replaces moves to the end. So the gradients are joined in one sink.

In a step, the search starts from the latest producer of the update's If. That must be the test of the gradients, whose
terms are in order, and not some gradient's node that the optimizer has replaced. So the If reads them through Waits.
"""

from __future__ import annotations

import itertools
import math

import onnx_ir as ir

from onnx_autodiff.emit.arrays import vector
from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.marks import gradients_in, is_ours
from onnx_autodiff.graph.scopes import in_order_of_use, input_of, is_used, producer_of, standard
from onnx_autodiff.shapes.facts import Kind, facts_of

# With few gradients or only tiny ones, the join would cost more than it is likely to save, and the order must do.
_FEWEST_JOINED, _SMALLEST_JOINED = 8, 256


def order_sinks(model: ir.Model) -> None:
    results = gradients_in(model)
    rank = {value: index for index, value in enumerate(in_order_of_use(model.graph, results.values()))}
    outputs = sorted(results, key=lambda output: rank[results[output]])
    tensors = [output for output in outputs if facts_of(output).kind is Kind.TENSOR]
    shapes = {output: facts_of(output).static_shape for output in tensors if not output.uses()}
    sizes = {output: math.prod(shape) for output, shape in shapes.items() if shape is not None}
    if len(sizes) >= _FEWEST_JOINED and max(sizes.values()) >= _SMALLEST_JOINED:
        # The sink copies its gradient, and may compute it first. So that is a small one of the last layers'.
        _join(model, tensors, min(list(sizes)[-_FEWEST_JOINED // 2 :], key=sizes.__getitem__))
    else:
        for output in outputs:
            _move_to_the_end(model.graph, output)


def slice_partly_read_splits(model: ir.Model) -> None:
    """The optimizer may put a Transpose behind each output of a Split. Behind an unread one, that is a new sink."""

    def slices(n: Call) -> list[Tensor | None]:
        (x, sizes), axis = n.inputs, [n.int("axis")]
        bounds = [vector(0), *itertools.accumulate(sizes[i : i + 1] for i in range(len(n.outputs)))]
        return [
            op.Slice.outputs([y.facts], x, start, stop, axis)[0] if is_used(y.value) else None
            for y, (start, stop) in zip(n.outputs, itertools.pairwise(bounds))
        ]

    splits = [node for node in standard(model.graph, "Split") if is_ours(node) and len(node.inputs) > 1]
    rewrite(model, [node for node in splits if not all(map(is_used, node.outputs))], "grad", slices)


def _join(model: ir.Model, outputs: list[ir.Value], carrier: ir.Value) -> None:
    sink = producer_of(carrier)
    gradient = input_of(sink)
    # A loss comes last, and so runs first. It would otherwise hold the last layer throughout.
    ours = set(outputs)
    losses = [v for v in model.graph.outputs if v not in ours and facts_of(v).is_float and _is_scalar(v)]
    joined = [gradient if output is carrier else output for output in outputs]
    with Builder(model, model.graph).working_for("schedule", "grad"):
        sink.replace_input_with(0, after(Tensor(gradient), *map(Tensor, [*joined, *losses])).value)
    model.graph.append(sink)


def _move_to_the_end(graph: ir.Graph, output: ir.Value) -> None:
    """With the node that computes it, which becomes the sink once the Identity is removed."""
    copy = producer_of(output)
    if not output.uses():
        maker = input_of(copy).producer()
        if maker is not None and all(reader is copy for value in maker.outputs for reader in value.consumers()):
            graph.append(maker)
        graph.append(copy)


def _is_scalar(value: ir.Value) -> bool:
    return facts_of(value).kind is Kind.TENSOR and facts_of(value).rank == 0
