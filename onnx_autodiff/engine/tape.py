"""Recording a value on each trip of a Loop, so that the backward Loop can read it back."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import flat, product, reshape, shape_of
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.control import add_output, placeholder
from onnx_autodiff.emit.packing import pack, unpack
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.engine.host import Host, append_output, output_at
from onnx_autodiff.graph.edit import graph_of, rewire
from onnx_autodiff.graph.marks import TAPE
from onnx_autodiff.graph.randomness import is_random
from onnx_autodiff.graph.scopes import made_by, name_of, reads
from onnx_autodiff.graph.traits import SHAPE_READERS
from onnx_autodiff.shapes.control import makes_every_trip, outer_unknowns, stacked
from onnx_autodiff.shapes.dims import Dim, fresh
from onnx_autodiff.shapes.facts import Facts, Kind, facts_of, is_fixed, unknown_shape
from onnx_autodiff.shapes.layout import as_shape

Reader = Callable[[Tensor], Tensor]

FLAT_TAPES = "onnx_autodiff.flat_tapes"  # In a model's meta: its Loops cannot carry sequences


class LoopHost(Host):
    """A value is taped as a scan output where its shape is fixed, and otherwise in a value that is carried."""

    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        super().__init__(model, node.attributes["body"].as_graph())
        self.node = node
        self.unknowns = outer_unknowns(node)
        self._readers: dict[ir.Value, Reader] = {}
        self._varying: set[ir.Value] = set()
        self._scanned: set[ir.Node] = set()

    @property
    def carry_count(self) -> int:
        return len(self.graph.inputs) - 2

    def is_stackable(self, facts: Facts) -> bool:
        return facts.kind is Kind.TENSOR and is_fixed(facts.shape, self.unknowns)

    def is_stack(self, value: ir.Value) -> bool:
        return value in self.node.outputs[self.carry_count :]

    def is_costly(self, value: ir.Value) -> bool:
        return value.graph is self.graph and value not in self.graph.outputs[1 + self.carry_count :]

    def why_not_saved(self, value: ir.Value) -> str | None:
        if self.is_stackable(facts_of(value)):
            return None
        is_tensor = facts_of(value).kind is Kind.TENSOR
        return "its shape may change from trip to trip" if is_tensor else "a Loop can stack only tensors"

    def always_saves(self, value: ir.Value) -> bool:
        """A shape is far smaller than what it would be recomputed from."""
        return made_by(value, *SHAPE_READERS) is not None

    def never_saves(self, value: ir.Value) -> bool:
        """What is the same on every trip is not worth a tape."""
        if value.producer() not in self._scanned:
            self._varying.update(self.graph.inputs)
            for node in self.graph:
                if not self._varying.isdisjoint(reads(node)) or is_random(node, self.model):
                    self._varying.update(node.outputs)
                self._scanned.add(node)
        return value not in self._varying

    def save(self, value: ir.Value) -> None:
        self.reader(value)

    def reader(self, value: ir.Value) -> Reader:
        """A function that gives `value` as it was on a given trip."""
        if value not in self._readers:
            self._readers[value] = self._record(value)
        return self._readers[value]

    def stack(self, value: ir.Value) -> Tensor:
        """The scan output that holds `value`, which is added if there is none."""
        rows = list(self.graph.outputs[1 + self.carry_count :])
        if value in rows:
            return Tensor(output_at(self.node, self.carry_count + rows.index(value)))
        add_output(self.graph, value, self.model)
        return Tensor(append_output(self.node, value, stacked(facts_of(value), self._trips())))

    def _trips(self) -> Dim:
        """An If around the Loop needs a stand-in for each stack, of the same shape where that is known."""
        limit = self.node.inputs[0]
        trips = as_shape(facts_of(limit)) if limit and makes_every_trip(self.node) else None
        return trips[0] if trips else fresh()

    def _record(self, value: ir.Value) -> Reader:
        facts = facts_of(value)
        if self.is_stackable(facts) or value in self.graph.outputs[1 + self.carry_count :]:
            rows = self.stack(value)
            return lambda trip: op.Gather(rows, trip)
        if facts.kind is Kind.TENSOR:
            return self._end_to_end(Tensor(value)) if FLAT_TAPES in self.model.meta else self._listed(Tensor(value))
        with Builder(self.model, self.graph).active():
            parts = pack(Tensor(value))
        readers = [self.reader(part.value) for part in parts]
        return lambda trip: unpack([read(trip) for read in readers], facts)

    def _listed(self, x: Tensor) -> Reader:
        """In a sequence. Each append costs time in proportion to its length."""
        facts = Facts(x.dtype, kind=Kind.SEQUENCE)
        _, items = self._collect(x, facts, lambda: op.SequenceEmpty(dtype=x.dtype), op.SequenceInsert)
        return lambda trip: op.SequenceAt(items, trip)

    def _end_to_end(self, x: Tensor) -> Reader:
        """In one vector. Each append copies all of it. It starts with a spare element, as OpenVINO needs."""
        facts = Facts(x.dtype, unknown_shape(1))
        so_far, elements = self._collect(
            x, facts, lambda: constant([0], x.dtype), lambda tape, x: op.Concat(tape, flat(x), axis=0)
        )
        with Builder(self.model, self.graph).active():
            start, sizes = shape_of(so_far), shape_of(x)
        read_start, read_sizes = self.reader(start.value), self.reader(sizes.value)

        def read(trip: Tensor) -> Tensor:
            start, sizes = read_start(trip), read_sizes(trip)
            return reshape(elements[start : start + product(sizes)], sizes)

        return read

    def _collect(
        self, x: Tensor, facts: Facts, nothing: Callable[[], Tensor], append: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Carry a tape through the Loop. Returns it as a trip finds it, and as the last trip leaves it."""
        with Builder(self.model, graph_of(self.node), before=self.node).active():
            empty, position = nothing(), self.carry_count
        final = facts.shaped(unknown_shape(1)) if facts.kind is Kind.TENSOR else facts
        before, after = (placeholder(f"{name_of(x.value)}/tape", known) for known in (facts, final))
        before.meta[TAPE] = True
        self.graph.inputs.append(before)
        with Builder(self.model, self.graph).active():
            add_output(self.graph, append(Tensor(before), x).value, self.model, 1 + position)
        outputs = [*self.node.outputs[:position], after, *self.node.outputs[position:]]
        self.node = rewire(self.node, [*self.node.inputs, empty.value], outputs)
        return Tensor(before), Tensor(after)
