"""Adding inputs and outputs to a model under the documented names, and recording what each one means."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.emit.arrays import shape_of
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.control import placeholder
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.engine.cotangents import cotangent_facts
from onnx_autodiff.graph import state
from onnx_autodiff.graph.edit import forget_numbers
from onnx_autodiff.graph.manifest import Port, Role
from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array, stored_tensor
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.shapes.facts import Facts, Kind, facts_of, unknown_shape

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class Interface:
    """A new name that an input or output already has counts up: `x_grad2`. An inner value gives way instead."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._graph = model, model.graph
        self._names = Namespace(map(name_of, (*model.graph.inputs, *model.graph.outputs)), separator="")
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.fills: dict[str, float] = {}

    @property
    def added(self) -> set[str]:
        return {port.name for port in (*self.inputs, *self.outputs)}

    def add_input(self, name: str, facts: Facts, role: Role, of: str = "", rank_hint: ir.Shape | None = None) -> Tensor:
        value = placeholder(self._names.claim(name), facts)
        declare(value, with_names=True, rank_hint=rank_hint)
        self._graph.inputs.append(value)
        self.inputs.append(Port(name_of(value), role, of or name))
        return Tensor(value)

    def add_optional_input(self, name: str, default: Array, role: Role, of: str = "") -> Tensor:
        """It has the rank of its `default`, and any sizes."""
        tensor = ir.tensor(default)
        fed = self.add_input(name, Facts(tensor.dtype, unknown_shape(default.ndim)), role, of)
        fed.value.const_value = tensor
        self._graph.register_initializer(fed.value)
        return fed

    def add_sized_input(
        self, name: str, facts: Facts, sizes: Tensor, role: Role, of: str, rank_hint: ir.Shape | None
    ) -> Tensor:
        """onnxruntime does not check symbolic sizes, and an input that broadcasts would give a wrong gradient."""
        fed = self.add_input(name, facts, role, of, rank_hint)
        return fed if facts.static_shape is not None else op.Reshape.outputs([facts], fed, sizes, allowzero=1)[0]

    def add_seed(self, y: ir.Value, suffix: str = "grad", role: Role = Role.SEED) -> Tensor:
        name, facts = f"{y.name}_{suffix}", cotangent_facts(facts_of(y))
        if facts_of(y).kind is not Kind.TENSOR:
            return self.add_input(name, facts, role, name_of(y), y.shape)
        return self.add_sized_input(name, facts, shape_of(Tensor(y)), role, name_of(y), y.shape)

    def add_optimizer_state(self, name: str, facts: Facts, fill: float) -> Tensor:
        fed = self.add_input(name, facts, Role.OPTIMIZER)
        if fill:
            self.fills[name_of(fed.value)] = fill
        return fed

    def feed_stored(self, values: Iterable[ir.Value], role: Role, *, widen: bool = False) -> dict[ir.Value, ir.Value]:
        """Turn the stored tensors among `values` into required inputs, whose starting state their numbers become.

        Returns the input for each. With `widen`, that of a half-precision tensor is float32.
        """
        stored = {value: tensor for value in values if (tensor := stored_tensor(value)) is not None}
        inputs = {}
        for value in stored:
            name = name_of(value)
            forget_numbers(value)
            inputs[value] = fed = self._widened(value) if widen and facts_of(value).dtype in _HALVES else value
            if not fed.is_graph_input():
                if not fed.is_graph_output():
                    fed.name = self._names.claim(name)
                    declare(fed, with_names=True)
                self._graph.inputs.append(fed)
            self.inputs.append(Port(name_of(fed), role, name))
        state.attach(self._model, {inputs[value]: tensor for value, tensor in stored.items()})
        return inputs

    def rename_output(self, name: str) -> None:
        """Make an output of the source give up its name, and count up instead."""
        for value in dict.fromkeys(self._graph.outputs):
            if value.name == name and not value.is_graph_input():
                value.name = self._names.claim(name)
                self._names.release(name)
                self.outputs.append(Port(value.name, Role.RENAMED, name))

    def expose(self, value: ir.Value) -> None:
        if not value.is_graph_output():
            self._graph.outputs.append(value)
            if not value.is_graph_input():
                value.name = self._names.claim(name_of(value))
                declare(value, with_names=True, rank_hint=value.shape)
            self.outputs.append(Port(name_of(value), Role.EXPOSED, name_of(value)))

    def add_output(
        self,
        name: str,
        tensor: Tensor,
        role: Role,
        of: str = "",
        *,
        facts: Facts | None = None,
        rank_hint: ir.Shape | None = None,
        by: tuple[str, ...] = (),
    ) -> ir.Value:
        output = current_builder().copy(tensor.value, facts or tensor.facts)
        output.name = self._names.claim(name)
        declare(output, with_names=True, rank_hint=rank_hint)
        self._graph.outputs.append(output)
        self.outputs.append(Port(output.name, role, of or name, by))
        return output

    def add_derivative(
        self, tensor: Tensor, primal: ir.Value, suffix: str = "grad", role: Role = Role.GRADIENT
    ) -> ir.Value:
        """An output that is shaped like `primal`."""
        name, facts = name_of(primal), cotangent_facts(facts_of(primal))
        return self.add_output(f"{name}_{suffix}", tensor, role, name, facts=facts, rank_hint=primal.shape)

    def _widened(self, value: ir.Value) -> ir.Value:
        master = placeholder(name_of(value), replace(facts_of(value), dtype=ir.DataType.FLOAT, content=None))
        if value.is_graph_input():
            self._graph.inputs[list(self._graph.inputs).index(value)] = master
            declare(master)
        if not value.is_graph_output():
            value.name = f"{value.name}/rounded"
        cast = ir.Node("", "Cast", [master], [ir.AttrInt64("to", facts_of(value).dtype)], outputs=[value])
        self._graph.insert_before(self._graph[0], cast)
        return master
