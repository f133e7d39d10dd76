"""A model without state or randomness of its own, and its derivatives. Each is built when it is first used."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.derivatives.halves import halves_of
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import declared
from onnx_autodiff.options.transforms import TAKEN_BY, TARGETS
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.pipeline.commands import derive
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.targets.convert import convert
from onnx_autodiff.targets.target import target_named

Arrays = Mapping[str, Array]
Names = tuple[str, ...]


class Loaded:
    """A model that is ready to run. It ignores the feeds that it does not take."""

    def __init__(self, model: ir.Model, runtime: Runtime, outputs: Sequence[str] | None = None) -> None:
        """It consumes `model`, and computes only these `outputs`."""
        if outputs is not None:
            model.graph.outputs[:] = [value for value in model.graph.outputs if value.name in outputs]
            erase_dead_code(model)
        self._inputs = set(map(name_of, model.graph.inputs))
        self._session = load_consuming(model, runtime)

    def __call__(self, feeds: Arrays) -> dict[str, Array]:
        try:
            return self._session.run({name: x for name, x in feeds.items() if name in self._inputs})
        except RunError as error:
            raise UsageError(f"the model cannot run on these inputs: {error}. Check their shapes.") from error


class Passes:
    """The two passes for the gradients by some inputs. `seeds` has the name of each differentiable result's."""

    def __init__(self, whole: ir.Model, runtime: Runtime) -> None:
        record, (forward, self._backward) = manifest.read(whole)[-1], halves_of(whole, shares_inputs=True)
        self.seeds, self._gradients, self._runtime = record.ports(Role.SEED), record.ports(Role.GRADIENT), runtime
        self.saved = [port.name for port in manifest.read(forward)[-1].outputs if port.role is Role.SAVED]
        self.forward, self._loaded = Loaded(forward, runtime), dict[Names, Loaded]()

    def backward(self, wanted: Names, feeds: Arrays) -> list[Array]:
        """`feeds` holds the inputs, what was saved and the seeds."""
        outputs = [self._gradients[name] for name in wanted]
        if wanted not in self._loaded:
            self._loaded[wanted] = Loaded(copy_model(self._backward), self._runtime, outputs)
        gradients = self._loaded[wanted](feeds)
        return [gradients[name] for name in outputs]


class Differentiable:
    """`results` are the model's outputs, of which those in `floats` have gradients. `options` are for any transform."""

    def __init__(self, model: ir.Model, floats: Names, options: Mapping[str, object], runtime: Runtime) -> None:
        self.model, self.floats, self._options, self._runtime = model, floats, options, runtime
        self.results = tuple(map(name_of, model.graph.outputs))
        self.passes, self.gradient = functools.cache(self._passes), functools.cache(self._gradient)
        self.derivative = functools.cache(self._derivative)

    @functools.cached_property
    def run(self) -> Loaded:
        convert(copy := prepared_copy(self.model), target_named(TARGETS[0]))
        return Loaded(copy, self._runtime)

    def _passes(self, wrt: Names) -> Passes:
        return Passes(self._derived("vjp", wrt), self._runtime)

    def _gradient(self, wrt: Names) -> tuple[Differentiable, dict[str, str]]:
        """The gradients, as a function of the inputs and of these seeds. It runs the forward pass again."""
        model = self._derived("vjp", wrt)
        record, outputs = manifest.read(model)[-1], {value.name: value for value in model.graph.outputs}
        gradients = tuple(record.ports(Role.GRADIENT)[name] for name in wrt)
        model.graph.outputs[:] = [outputs[name] for name in gradients]
        erase_dead_code(model)
        options = {name: value for name, value in self._options.items() if name in ("rules", "stitch")}
        return Differentiable(model, gradients, options, self._runtime), record.ports(Role.SEED)

    def _derivative(self, command: str, wrt: Names) -> tuple[Loaded, manifest.Transform]:
        model = self._derived(command, wrt)
        return Loaded(model, self._runtime), manifest.read(model)[-1]

    def _derived(self, command: str, wrt: Names) -> ir.Model:
        own = {name: value for name, value in self._options.items() if name in declared(TAKEN_BY[command])}
        return derive(command, self.model, own | {"wrt": wrt, "of": self.floats, "allow_zero": True})[0]
