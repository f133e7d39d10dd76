"""The forward values that the backward pass keeps alive: their size, and recomputing them instead."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Container, Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.backward import SHAPE_READERS, substitute
from onnx_autodiff.graph.edit import copy_nodes
from onnx_autodiff.graph.names import ORIGIN, origin_of
from onnx_autodiff.graph.randomness import draws, is_random
from onnx_autodiff.graph.scopes import name_of, reads, subgraphs
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.passes.dce import erase_dead_nodes
from onnx_autodiff.rules.norm import dropout
from onnx_autodiff.shapes.facts import MAX_CONTENT, Kind, facts_of

_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_TYPICAL_SIZE = 32  # Stands for a symbolic size, where only proportions matter.


class Activations:
    """It is made before the backward pass, so that it can tell the two apart."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._graph = model, model.graph
        self._values = {value for node in model.graph for value in node.outputs}

    def saved_bytes(self, weights: Container[ir.Value]) -> int | None:
        """None if a size is not known."""
        forward, backward = self._passes()
        saved = [facts_of(value) for value in _saved(forward, backward, self._computed(forward, weights))]
        shapes = [facts.static_shape if facts.kind is Kind.TENSOR else None for facts in saved]
        sizes = [int(math.prod(shape) * f.dtype.itemsize) for f, shape in zip(saved, shapes) if shape is not None]
        return sum(sizes) if len(sizes) == len(saved) else None

    def recompute(
        self, kept: Collection[ir.Value] | None, gradients: Mapping[ir.Value, Tensor], weights: Container[ir.Value]
    ) -> None:
        """Keep only these, or without them, those that need the least memory. `gradients` has the active values'."""
        forward, backward = self._passes()
        computed = self._computed(forward, weights)
        if kept is None:
            kept = _cheapest_cuts(forward, _saved(forward, backward, computed), computed & gradients.keys())
        # What follows the last checkpoint is needed again at once.
        end = max((index for index, node in enumerate(forward) if any(v in kept for v in node.outputs)), default=0)
        dropped = {v for node in forward[:end] for v in node.outputs if v in computed and v not in kept}
        again = _Recomputation(self._model, {value for value in dropped if self._can_repeat(value)})
        flowing = {g.value for value, g in gradients.items() if value in computed and g.facts.kind is Kind.TENSOR}
        latest = next((value for value in self._graph.inputs if value in flowing), None)
        for node in backward:
            if latest is not None and not _reads_known_sizes(node):
                again.feed(node, Tensor(latest))
            latest = next((value for value in node.outputs if value in flowing), latest)

    def _passes(self) -> tuple[list[ir.Node], list[ir.Node]]:
        erase_dead_nodes(self._graph)
        nodes = list(self._graph)
        end = max((index + 1 for index, node in enumerate(nodes) if node.outputs[0] in self._values), default=0)
        return nodes[:end], nodes[end:]

    def _computed(self, forward: list[ir.Node], weights: Container[ir.Value]) -> set[ir.Value]:
        """The forward values that depend on the data, but for the tiny ones."""
        varying = {value for value in self._graph.inputs if value not in weights}
        for node in forward:
            if not varying.isdisjoint(reads(node)):
                varying.update(node.outputs)
        return {value for value in varying if value.producer() and value.name and not _is_tiny(value)}

    def _can_repeat(self, value: ir.Value) -> bool:
        node = value.producer()
        assert node is not None
        if node.op_type == "Dropout" and draws(node):
            return value is node.outputs[0]  # From its mask, which is kept.
        is_plain = not subgraphs(node) and not is_random(node, self._model)
        return is_plain and not value.is_graph_output() and facts_of(value).kind is Kind.TENSOR


class _Recomputation:
    def __init__(self, model: ir.Model, dropped: set[ir.Value]) -> None:
        self._model, self._dropped, self._builder = model, dropped, Builder(model, model.graph)
        self._position = {node: index for index, node in enumerate(model.graph)}
        self._copies: dict[ir.Value, ir.Value] = {}

    def feed(self, reader: ir.Node, gradient: Tensor) -> None:
        """Make `reader` use copies. Those that are not made yet wait for `gradient`."""
        missing: set[ir.Node] = set()
        pending = reads(reader)
        while pending:
            value = pending.pop()
            node = value.producer()
            if value in self._dropped and value not in self._copies and node is not None and node not in missing:
                missing.add(node)
                pending += reads(node)
        self._builder.cursor = reader
        with self._builder.active():
            for node in sorted(missing, key=self._position.__getitem__):
                self._builder.work_for(node, "again")
                self._repeat(node, gradient)
        substitute([reader], self._copies)

    def _repeat(self, node: ir.Node, gradient: Tensor) -> None:
        inputs = {value: self._copies[value] for value in reads(node) if value in self._copies}
        if not inputs:
            tensors = [value for value in reads(node) if facts_of(value).kind is Kind.TENSOR]
            for value in sorted(tensors, key=lambda value: stored_tensor(value) is not None)[:1]:
                inputs[value] = after(Tensor(value), gradient).value
        if node.op_type == "Dropout" and draws(node):
            x = reads(node)[0]
            self._copies[node.outputs[0]] = dropout(Call(node, self._model), Tensor(inputs.get(x, x))).value
            return
        (copy,) = copy_nodes([node], inputs)
        copy.name = f"{origin_of(node)}/again/{node.op_type}"
        copy.metadata_props[ORIGIN] = origin_of(node)
        for old, new in zip(node.outputs, copy.outputs):
            new.name = old.name and f"{name_of(old)}/again"
            if old in self._dropped:
                self._copies[old] = new
        self._builder.place([copy])


def _saved(forward: list[ir.Node], backward: list[ir.Node], computed: Container[ir.Value]) -> set[ir.Value]:
    """A view counts as the tensor that it is a view of."""
    owner: dict[ir.Value, ir.Value] = {}
    for node in forward:
        if node.op_type in _VIEWS and node.inputs[0] is not None:
            owner[node.outputs[0]] = owner.get(node.inputs[0], node.inputs[0])
    read = (owner.get(value, value) for node in backward if not _reads_known_sizes(node) for value in reads(node))
    return {value for value in read if value in computed}


def _cheapest_cuts(forward: list[ir.Node], saved: Collection[ir.Value], active: Collection[ir.Value]) -> set[ir.Value]:
    """Cut into equal parts where least is alive. The peak is all that crosses the cuts, plus the largest part."""
    born = {value: index for index, node in enumerate(forward) for value in node.outputs}
    last_read = {value: index for index, node in enumerate(forward) for value in reads(node) if value in active}
    changes, additions = np.zeros(len(forward) + 1), np.zeros(len(forward))
    for value, end in last_read.items():
        changes[[born[value], end]] += _typical_bytes(value), -_typical_bytes(value)
    for value in saved:
        additions[born[value]] += _typical_bytes(value)
    alive, so_far = changes.cumsum()[:-1], additions.cumsum()

    def cuts_for(parts: int) -> list[int]:
        edges = np.searchsorted(so_far, so_far[-1] * (np.arange(parts) + 0.5) / parts)
        return [int(start + alive[start:stop].argmin()) for start, stop in itertools.pairwise(edges) if start < stop]

    def peak(cuts: list[int]) -> float:
        return float(alive[cuts].sum() + np.diff([0, *so_far[cuts], so_far[-1]]).max())

    best = min(map(cuts_for, range(1, 2 * math.isqrt(len(saved)) + 2)), key=peak) if saved else []
    return {value for value, end in last_read.items() if any(born[value] <= cut < end for cut in best)}


def _reads_known_sizes(node: ir.Node) -> bool:
    """A later pass reads these from the model's inputs."""
    items = facts_of(node.outputs[0]).items if node.op_type in SHAPE_READERS else None
    return items is not None and None not in items


def _is_tiny(value: ir.Value) -> bool:
    facts = facts_of(value)
    return not facts.is_float and facts.static_shape is not None and math.prod(facts.static_shape) <= MAX_CONTENT


def _typical_bytes(value: ir.Value) -> float:
    facts = facts_of(value)
    sizes = [size if isinstance(size, int) else _TYPICAL_SIZE for size in facts.shape or [None] * 3]
    return math.prod(sizes) * (facts.dtype.itemsize if facts.is_float else 1)
