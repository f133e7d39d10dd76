"""Finding the examples in a model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, shape_of, vector
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.independence.layout import Along
from onnx_autodiff.shapes.dims import Dim, Symbolic
from onnx_autodiff.shapes.facts import Kind, Shape, facts_of


@dataclass(frozen=True)
class Entry:
    """`layouts` has the inputs that hold examples. The size of `axis` in `lead` is their number."""

    lead: ir.Value
    axis: int
    layouts: dict[ir.Value, Along]

    @property
    def size(self) -> Dim:
        return _shape(self.lead)[self.axis]

    def count(self) -> Tensor:
        return dim(Tensor(self.lead), self.axis)


def find_examples(inputs: Sequence[ir.Value], option: str) -> Entry:
    """They lie along a size whose name says "batch", or else along a first axis, by preference a symbolic one."""
    for value in inputs:
        if facts_of(value).kind is not Kind.TENSOR or facts_of(value).shape is None:
            raise UsageError(f"{option} needs inputs of known rank, unlike '{value.name}'. Give --input-shape.")
    places = [(value, axis, size) for value in inputs for axis, size in enumerate(_shape(value))]
    if not places:
        raise UsageError(f"{option} needs an input with an axis of examples, and the model has none. Leave it out.")
    lead, axis, batch = min(places, key=lambda at: (not _says_batch(at[2]), at[1] > 0, isinstance(at[2], int)))
    layouts = {}
    for value in inputs:
        shape = _shape(value)
        if isinstance(batch, int):
            axes = [0] if shape[:1] == (batch,) else []
        else:
            axes = [position for position, size in enumerate(shape) if size == batch]
            # Exporters often give each input's batch a name of its own.
            axes = axes or [0 for size in shape[:1] if isinstance(size, Symbolic) and size not in _shape(lead)]
        if len(axes) > 1:
            raise UsageError(f"{option}: '{value.name}' pairs each example with the others. Leave the option out.")
        if axes:
            layouts[value] = Along(axes[0])
    return Entry(lead, axis, layouts)


def tie_batch_sizes(model: ir.Model, entry: Entry) -> Entry:
    """Read each input through a Reshape to the lead's batch size, which a run checks and inference relies on."""
    layouts, builder = dict(entry.layouts), Builder(model, model.graph)
    builder.cursor = model.graph[0] if len(model.graph) else None
    with builder.active():
        for value, layout in entry.layouts.items():
            if _shape(value)[layout.axis] != entry.size:
                builder.work_for(name_of(value), "batch")
                readers = value.uses()
                tied = op.Reshape(Tensor(value), vector(entry.count(), shape_of(Tensor(value), 1)), allowzero=1)
                for node, index in readers:
                    node.replace_input_with(index, tied.value)
                layouts[tied.value] = layout
    return Entry(entry.lead, entry.axis, layouts)


def _says_batch(size: Dim) -> bool:
    return isinstance(size, Symbolic) and "batch" in (size.name or "").lower()


def _shape(value: ir.Value) -> Shape:
    return facts_of(value).shape or ()
