"""The start of a forward pass that nothing trained reaches. For the same batch, it is the same in every epoch."""

from __future__ import annotations

from collections.abc import Container, Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.data.spill import Spill
from onnx_autodiff.graph.edit import copy_model, replace_output
from onnx_autodiff.graph.manifest import Examples
from onnx_autodiff.graph.randomness import draws
from onnx_autodiff.graph.scopes import (
    defined_in,
    downstream,
    is_used,
    made_by,
    name_of,
    required_inputs,
    run_by,
    upstream,
    values_by_name,
)
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.graph.traits import COSTLY_WORDS, SHAPE_READERS
from onnx_autodiff.independence.analysis import layouts_in
from onnx_autodiff.independence.layout import Along
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.prepare.pipeline import raised_copy
from onnx_autodiff.runtime.layout import Batch, Layout
from onnx_autodiff.runtime.step_model import Signature
from onnx_autodiff.shapes.facts import facts_of

MOST_BYTES_KEPT = 4 << 30
_SHARE_WORTH_KEEPING = 0.25


class Prefix:
    """A model of its own. What the rest of the step reads of it, its *ends*, becomes part of each batch.

    Attributes:
        axes: Where each end has its examples, if they are proven not to mix. Otherwise it is empty.
    """

    def __init__(self, step: ir.Model, ends: list[str], axes: Mapping[str, int], runtime: Runtime) -> None:
        model = copy_model(step)
        values = values_by_name(model.graph)
        model.graph.outputs[:] = [values[name] for name in ends]
        erase_dead_code(model)
        model.graph.inputs[:] = [value for value in model.graph.inputs if is_used(value)]
        self.axes, self._session = axes, load_consuming(model, runtime)
        self._types = self._session.tensor_outputs()

    @classmethod
    def of(cls, step: ir.Model, signature: Signature, runtime: Runtime, examples: Examples | None) -> Prefix | None:
        """None unless it saves much. With `examples`, each end must be one that can be kept example by example."""
        graph, inputs = step.graph, required_inputs(step.graph)
        data = {x for x in inputs if x.name in signature.data and not (examples and x.name in examples.merged)}
        random = [value for node in graph if any(map(draws, run_by(node, step))) for value in node.outputs]
        steady = downstream(data, graph) - downstream([*(x for x in inputs if x not in data), *random], graph)
        needed = upstream([values_by_name(graph)[signature.loss]])
        products = [node.outputs[0] for node in graph if any(word in node.op_type for word in COSTLY_WORDS)]
        products = [value for value in products if value in needed]

        def is_worthwhile(saved: Container[ir.Value]) -> bool:
            return sum(value in saved for value in products) >= max(_SHARE_WORTH_KEEPING * len(products), 1)

        if not is_worthwhile(steady):
            return None
        # The backward pass may read a frozen value's shape, for which the value need not be kept.
        kept = {value for value in steady - data if value in needed or made_by(value, *SHAPE_READERS)}
        axes = {} if examples is None else _axes_of_examples(raised_copy(step), examples)
        if examples is not None:
            kept = {value for value in kept & downstream(products, graph) if value.name in axes}
        rest = upstream(graph.outputs, kept.__contains__)
        ends = [name_of(value) for value in defined_in(graph) if value in rest and value in kept]
        if not is_worthwhile({value for value in products if value not in rest or value in kept}):
            return None
        prefix = cls(step, ends, {name: axes[name] for name in ends if name in axes}, runtime)
        return prefix if len(prefix._types) == len(ends) else None

    def remove_from(self, model: ir.Model) -> None:
        ends = [value for name, value in values_by_name(model.graph).items() if name in self._types]
        for value in ends:
            replace_output(value, ir.Value(name=f"{value.name}/prefix"))
            value.type, value.shape = self._types[name_of(value)]
            model.graph.inputs.append(value)
        erase_dead_code(model)

    def completed(self, batch: Batch) -> Batch:
        """`batch` has the model's types."""
        if self._types.keys() <= batch.keys():
            return batch
        return {**batch, **dict(zip(self._types, self._session.fetch(self._types, {}, batch)))}


class ByExample:
    """The ends for each example of a data set, kept on disk. A batch of any examples is put together from them.

    They are computed for `size` neighbours at a time, so that their rounding does not depend on any shuffle.
    """

    def __init__(self, prefix: Prefix, arrays: Batch, layout: Layout, size: int) -> None:
        self._prefix, self._arrays, self._layout, self._count = prefix, arrays, layout, layout.count(arrays)
        self._size = layout.fixed or min(size, self._count)
        self._kept: Spill[Batch] = Spill()
        self._places: dict[int, int] = {}

    def __getitem__(self, examples: Array) -> Batch:
        """Nothing, if all would take too much room."""
        if not self._places:
            self._compute(0)
        if self._kept.size / len(self._kept) * self._count > MOST_BYTES_KEPT or not len(examples):
            return {}
        places = [divmod(int(example), self._size) for example in examples]
        for group in {group for group, _ in places} - self._places.keys():
            self._compute(group)
        each = [self._kept[self._places[group] + index] for group, index in places]
        return {name: np.stack([own[name] for own in each], axis) for name, axis in self._prefix.axes.items()}

    def _compute(self, group: int) -> None:
        examples = np.arange(group * self._size, (group + 1) * self._size) % self._count
        batch = self._prefix.completed(self._layout.converted(self._layout.take(self._arrays, examples)))
        self._places[group] = len(self._kept)
        for index in range(self._size):
            self._kept.append({name: batch[name].take(index, axis) for name, axis in self._prefix.axes.items()})


def _axes_of_examples(step: ir.Model, examples: Examples) -> dict[str, int]:
    """For the values that have an entry for each example, which no other example has a say in."""
    given = {x: Along(examples.axes[x.name]) for x in step.graph.inputs if x.name and x.name in examples.axes}
    sizes = [shape[at.axis] for x, at in given.items() if (shape := facts_of(x).shape)]
    if examples.doubt or not sizes:
        return {}
    layouts = layouts_in(step, sizes[0], given).items()
    return {
        name_of(value): at.axis
        for value, at in layouts
        if isinstance(at, Along) and (facts_of(value).shape or ())[at.axis : at.axis + 1] == (sizes[0],)
    }
