"""Adding inputs and outputs to a model under the documented names, and recording what each one means."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import shape_of
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.control import placeholder
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.engine.cotangents import cotangent_facts
from onnx_autodiff.graph import state
from onnx_autodiff.graph.edit import erase, orphan
from onnx_autodiff.graph.manifest import Port, Role
from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.shapes.facts import Kind, facts_of


class Interface:
    """A new name that an input or output already has counts up: `x_grad2`. An inner value gives way instead."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._graph = model, model.graph
        self._names = Namespace(map(name_of, (*model.graph.inputs, *model.graph.outputs)), separator="")
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []

    def feed_weights(self, values: Iterable[ir.Value]) -> None:
        """Turn the stored tensors among `values` into required inputs. Their numbers become the starting state."""
        stored = {value: tensor for value in values if (tensor := stored_tensor(value)) is not None}
        for value in stored:
            if (producer := value.producer()) is not None:
                erase(producer)
                orphan(value)
            else:
                del self._graph.initializers[name_of(value)]
            value.const_value = None
            if not value.is_graph_input():
                self._graph.inputs.append(value)
                self._publish(value)
            self.inputs.append(Port(name_of(value), Role.WEIGHT, name_of(value)))
        state.attach(self._model, {name_of(value): tensor for value, tensor in stored.items()})

    def expose(self, value: ir.Value) -> None:
        if not value.is_graph_output():
            self._graph.outputs.append(value)
            self._publish(value)
            self.outputs.append(Port(name_of(value), Role.EXPOSED, name_of(value)))

    def add_seed(self, y: ir.Value) -> Tensor:
        facts = cotangent_facts(facts_of(y))
        seed = placeholder(self._names.claim(f"{y.name}_grad"), facts)
        declare(seed, with_names=True, rank_hint=y.shape)
        self._graph.inputs.append(seed)
        self.inputs.append(Port(name_of(seed), Role.SEED, name_of(y)))
        if facts.kind is not Kind.TENSOR or facts_of(y).kind is not Kind.TENSOR or facts.static_shape is not None:
            return Tensor(seed)
        # onnxruntime does not check symbolic sizes, and a seed that broadcasts would give a wrong gradient.
        sizes = shape_of(Tensor(y))
        return op.Reshape.outputs([facts], Tensor(seed), sizes, allowzero=1)[0]

    def add_output(self, tensor: Tensor, role: Role, primal: ir.Value, suffix: str) -> ir.Value:
        builder = current_builder()
        node = builder.new_node("Identity", [tensor.value], {}, outputs=[cotangent_facts(facts_of(primal))])
        builder.place([node])
        (output,) = node.outputs
        output.name = self._names.claim(f"{primal.name}_{suffix}")
        declare(output, with_names=True, rank_hint=primal.shape)
        self._graph.outputs.append(output)
        self.outputs.append(Port(output.name, role, name_of(primal)))
        return output

    def _publish(self, value: ir.Value) -> None:
        if name_of(value) not in self._names:
            self._names.claim(name_of(value))
            declare(value, with_names=True, rank_hint=value.shape)
