"""The state of a step model, written as if it were variables: each is an input `s`, and ends as an output `s_next`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnx_autodiff.emit.control import if_else
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.marks import HARMLESS
from onnx_autodiff.graph.scopes import made_by, name_of
from onnx_autodiff.options.optimizers import SLOTS
from onnx_autodiff.shapes.facts import Facts

_COUNTER = Facts(ir.DataType.INT32, ())  # JavaScript and IPUs have no plain int64.


class Variable:
    """`start` is the input, and `now` what it has become so far."""

    def __init__(self, start: Tensor) -> None:
        self.start = self.now = start

    @property
    def name(self) -> str:
        return name_of(self.start.value)


class Variables:
    def __init__(self, interface: Interface, stored: Iterable[ir.Value]) -> None:
        self._interface, self._stored = interface, set(map(name_of, stored))
        self._all: dict[str | ir.Value, Variable] = {}

    def __contains__(self, stored: object) -> bool:
        return stored in self._all

    def of_stored(self, values: Iterable[ir.Value], role: Role) -> dict[ir.Value, Variable]:
        """Stored tensors become state, in single precision at least."""
        values = list(values)
        inputs = self._interface.feed_stored([value for value in values if value not in self._all], role, widen=True)
        self._all |= {value: Variable(Tensor(fed)) for value, fed in inputs.items()}
        return {value: self._all[value] for value in values}

    def slot(self, weight: Variable, name: str, fill: float = 0) -> Variable:
        assert name in SLOTS, "export would take it for a weight"
        return self._named(f"{weight.name}.{name}", weight.start.facts.without_content(), fill)

    def shared(self, name: str, facts: Facts = _COUNTER, fill: float = 0) -> Variable:
        return self._named(f"optimizer.{name}", facts, fill)

    def when(self, condition: Tensor, change: Callable[[], None]) -> None:
        """Make the changes only if the condition holds at run time."""
        before = {variable: variable.now for variable in self._all.values()}
        changed: list[Variable] = []

        def then() -> list[Tensor]:
            change()
            changed.extend(v for v in self._all.values() if v.now.value is not before.get(v, v.start).value)
            return [variable.now for variable in changed]

        results = if_else(condition, then, lambda: [before.get(variable, variable.start) for variable in changed])
        for variable, result in zip(changed, results):
            variable.now = result
            if node := made_by(result.value, "If"):
                node.meta[HARMLESS] = True

    def add_outputs(self) -> None:
        for variable in self._all.values():
            facts = variable.start.facts.without_content()
            self._interface.add_output(f"{variable.name}_next", variable.now, Role.NEXT, variable.name, facts=facts)

    def _named(self, name: str, facts: Facts, fill: float) -> Variable:
        if name not in self._all:
            if name in self._stored:
                raise UsageError(f"the model stores '{name}', a name that the optimizer needs. Rename that tensor.")
            self._all[name] = Variable(self._interface.add_optimizer_state(name, facts, fill))
        return self._all[name]
