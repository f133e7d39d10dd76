"""`grad --per-sample`.

The forward pass and the backward pass of the activations run once, for the whole batch. They part by example only
where a weight joins them. From there back to the weights, a Loop makes a trip for each example.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.emit.arrays import along, arange, dim, flat, full, move_axis, reshape, shape_of, vector
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.control import loop, map_sequences
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.engine import cotangents
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.engine.sweep import Contributions, Sweep, accumulate
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of, operator_name, reads
from onnx_autodiff.independence.layout import Along
from onnx_autodiff.independence.losses import outer_size
from onnx_autodiff.passes.invariants import hoist_invariants
from onnx_autodiff.rules.linear import ELEMENTWISE
from onnx_autodiff.shapes.facts import Kind
from onnx_autodiff.transforms.per_example import Batch

# These run on one example as they do on many. Each has the inputs that are broadcast to the result.
_SLICEABLE = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gather"), slice(0)),
    **dict.fromkeys(("BatchNormalization", "GroupNormalization", "InstanceNormalization"), slice(0)),
    **dict.fromkeys((*ELEMENTWISE, "MatMul", "LayerNormalization", "RMSNormalization"), slice(None)),
    "Gemm": slice(2, None),
}


def add_per_sample_gradients(
    sweep: Sweep, batch: Batch, seeds: list[tuple[ir.Value, Tensor]], wrt: Sequence[ir.Value], interface: Interface
) -> None:
    for x, gradient in _gradients(sweep, batch, seeds, wrt).items():
        interface.add_output(f"{x.name}_grad", gradient, Role.GRADIENT, name_of(x))


def _gradients(
    sweep: Sweep, batch: Batch, seeds: list[tuple[ir.Value, Tensor]], wrt: Sequence[ir.Value]
) -> dict[ir.Value, Tensor]:
    """Each has the examples along its first axis."""
    graph = sweep.activity.model.graph
    totals = sweep(graph, batch.seeds(seeds))
    current_builder().work_for("per_sample", "grad")
    if batch.is_single:
        held = {x: layout.axis for x in wrt if isinstance(layout := batch.layouts.get(x), Along)}
        gradients = {x: cotangents.or_zeros(totals, x) for x in wrt}
        return {x: move_axis(g, held[x], 0) if x in held else op.Unsqueeze(g, [0]) for x, g in gradients.items()}
    for y in batch.results:
        if not isinstance(layout := batch.layouts.get(y), Along) or layout.outer != 1:
            raise batch.lacks_axis(y)
    shared = [x for x in wrt if batch.layouts.get(x) is None]
    reached = [x for x in shared if x in totals]
    stacks = dict(zip(reached, _ExampleSweep(sweep, batch, totals).stacks(reached))) if reached else {}

    def gradient(x: ir.Value) -> Tensor:
        if x not in shared:
            return move_axis(cotangents.or_zeros(totals, x), batch.axis_of(x), 0)
        sizes = vector(batch.entry.count(), shape_of(Tensor(x)))
        # After no trips, a stack does not have the shape that it is said to have.
        return op.Reshape(stacks[x], sizes, allowzero=1) if x in stacks else full(sizes, 0, Tensor(x).dtype)

    return {x: gradient(x) for x in wrt}


class _ExampleSweep:
    """`totals` holds the gradients for the whole batch."""

    def __init__(self, sweep: Sweep, batch: Batch, totals: dict[ir.Value, Tensor]) -> None:
        self._sweep, self._batch, self._totals = sweep, batch, totals
        self._shared = {value for value in totals if batch.layouts.get(value) is None and value in sweep.activity}

    def stacks(self, wanted: Sequence[ir.Value]) -> list[Tensor]:
        def step(example: Tensor, _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            own = self._gradients(example)
            return [], [cotangents.or_zeros(own, value) for value in wanted]

        _, stacks = loop(self._batch.entry.count(), [], step)
        node = stacks[0].value.producer()
        assert node is not None
        hoist_invariants(node, self._sweep.activity.model)
        return stacks

    def _gradients(self, example: Tensor) -> dict[ir.Value, Tensor]:
        own: dict[ir.Value, Tensor] = {}
        for node in reversed(list(self._sweep.activity.model.graph)):
            if self._sweep.passes(node) and not self._shared.isdisjoint(reads(node)):
                current_builder().work_for(node, "grad")
                is_cut = self._is_sliceable(node)
                accumulate(own, self._on_slices(node, example) if is_cut else self._masked(node, example, own))
        return own

    def _is_sliceable(self, node: ir.Node) -> bool:
        name, y, layout = operator_name(node), Tensor(node.outputs[0]), self._layout(node.outputs[0])
        if layout is None or y.rank is None or name not in _SLICEABLE:
            return False
        if name == "Gather" and self._layout(node.inputs[0]):
            return False
        shapes = [Tensor(x).shape for x in node.inputs[_SLICEABLE[name]] if x and self._layout(x) is None]
        if name == "MatMul" and all(shape is not None and len(shape) <= 2 for shape in shapes):
            return True
        if name == "MatMul" and any((Tensor(x).rank or 0) < 2 for x in node.inputs if x):
            return False
        # A shared input must be broadcast along the examples, and not have a row for each.
        at = layout.axis - y.rank
        return all(shape is not None and (len(shape) < -at or shape[at] == 1) for shape in shapes)

    def _on_slices(self, node: ir.Node, example: Tensor) -> Contributions:
        """The rule is applied to a twin of the node that sees one example. The twin runs only if the rule reads it."""

        def cut(x: Tensor, like: ir.Value) -> Tensor:
            layout = self._layout(like)
            return x if layout is None else op.Gather(x, self._rows(x, layout, example), axis=layout.axis)

        inputs = [value and cut(Tensor(value), value).value for value in node.inputs]
        twin = current_builder().emit(node.op_type, inputs, node.attributes, outputs=len(node.outputs))[0].producer()
        assert twin is not None
        incoming = [
            cotangents.label(cut(self._totals[y], y), Tensor(like)) if y in self._totals else None
            for y, like in zip(node.outputs, twin.outputs)
        ]
        return self._sweep.pull_back(twin, incoming, self._shared) if any(g is not None for g in incoming) else []

    def _masked(self, node: ir.Node, example: Tensor, own: dict[ir.Value, Tensor]) -> Contributions:
        """The node is differentiated for the whole batch, with the gradients of the other examples set to zero."""

        def only_this(g: Tensor, layout: Along) -> Tensor:
            if g.facts.kind is Kind.SEQUENCE:
                return map_sequences(lambda item: only_this(item, layout), g)
            return op.Where(along(op.Equal(self._owners(g, layout), example), layout.axis, g), g, 0)

        def gradient(y: ir.Value) -> Tensor | None:
            if (layout := self._layout(y)) is None:
                return own.get(y)
            return cotangents.label(only_this(self._totals[y], layout), Tensor(y)) if y in self._totals else None

        incoming = [gradient(y) if y in self._sweep.activity else None for y in node.outputs]
        return self._sweep.pull_back(node, incoming, self._shared) if any(g is not None for g in incoming) else []

    def _rows(self, x: Tensor, layout: Along, example: Tensor) -> Tensor:
        """The positions of one example along its axis."""
        if x.shape and x.shape[layout.axis] == self._batch.entry.size:
            return reshape(example, 1)
        return flat(op.Gather(reshape(arange(dim(x, layout.axis)), *self._factors(x, layout)), example, axis=1))

    def _owners(self, x: Tensor, layout: Along) -> Tensor:
        """The example of each position along the axis."""
        _, batch, inner = self._factors(x, layout)
        return arange(dim(x, layout.axis)) // op.Max(inner, 1) % op.Max(batch, 1)

    def _factors(self, x: Tensor, layout: Along) -> tuple[Tensor, Tensor, Tensor]:
        outer, batch = outer_size(x, layout, self._batch.entry), self._batch.entry.count()
        return outer, batch, dim(x, layout.axis) // op.Max(outer * batch, 1)

    def _layout(self, value: ir.Value | None) -> Along | None:
        layout = None if value is None else self._batch.layouts.get(value)
        return layout if isinstance(layout, Along) else None
