"""The start of a forward pass that nothing trained reaches. For the same batch, it is the same in every epoch."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.graph.edit import copy_model, erase, orphan
from onnx_autodiff.graph.randomness import draws
from onnx_autodiff.graph.scopes import downstream, is_used, name_of, reads, required_inputs, run_by, values_by_name
from onnx_autodiff.graph.traits import SHAPE_READERS
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.runtime.layout import Batch

_PRODUCTS = ("Conv", "MatMul", "Gemm", "Attention")  # In the names of the operators that take the time
_SHARE_WORTH_KEEPING = 0.25


class Prefix:
    """A model of its own. What the rest of the step reads of it becomes part of each batch."""

    def __init__(self, step: ir.Model, ends: list[str], runtime: Runtime) -> None:
        model = copy_model(step)
        values = values_by_name(model.graph)
        model.graph.outputs[:] = [values[name] for name in ends]
        erase_dead_code(model)
        model.graph.inputs[:] = [value for value in model.graph.inputs if is_used(value)]
        self._session = load_consuming(model, runtime)
        self._types = self._session.tensor_outputs()

    @classmethod
    def of(cls, step: ir.Model, data: Collection[str], loss: str, runtime: Runtime) -> Prefix | None:
        """None unless it saves much."""
        graph, inputs = step.graph, required_inputs(step.graph)
        random = [value for node in graph if any(map(draws, run_by(node, step))) for value in node.outputs]
        moving = downstream([*(value for value in inputs if value.name not in data), *random], graph)
        steady = downstream((value for value in inputs if value.name in data), graph) - moving
        needed = closure([values_by_name(graph)[loss]], lambda v: reads(node) if (node := v.producer()) else ())
        forward = [node for node in graph if any(value in needed for value in node.outputs)]
        # The backward pass may read a frozen value's shape, for which the value need not be kept.
        nodes = {
            node for node in (*forward, *(n for n in graph if n.op_type in SHAPE_READERS)) if node.outputs[0] in steady
        }
        products = [node in nodes for node in forward if any(word in node.op_type for word in _PRODUCTS)]
        if not any(products) or sum(products) < _SHARE_WORTH_KEEPING * len(products):
            return None
        read = (value for node in graph if node not in nodes for value in reads(node))
        ends = [name_of(value) for value in dict.fromkeys((*read, *graph.outputs)) if value.producer() in nodes]
        prefix = cls(step, ends, runtime)
        return prefix if len(prefix._types) == len(ends) else None

    def remove_from(self, model: ir.Model) -> None:
        ends = [value for name, value in values_by_name(model.graph).items() if name in self._types]
        for node in filter(None, {value.producer() for value in ends}):
            erase(node)
        for value in ends:
            value.type, value.shape = self._types[name_of(value)]
            model.graph.inputs.append(orphan(value))
        erase_dead_code(model)

    def completed(self, batch: Batch) -> Batch:
        """`batch` has the model's types."""
        if self._types.keys() <= batch.keys():
            return batch
        return {**batch, **dict(zip(self._types, self._session.fetch(self._types, {}, batch)))}
