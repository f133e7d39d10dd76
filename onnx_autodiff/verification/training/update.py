"""Checking the next state that a step model, or its update half, returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import PLAIN, TUNED, Setting
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.bounded import ModelFile
from onnx_autodiff.verification.training.optimizers import GROWTH_INTERVAL, Slots, State, next_state
from onnx_autodiff.verification.values import Datum, norm

Gradients = Callable[[dict[str, Datum], Setting], dict[str, Datum]]

MODEST_LOSS_SCALE = 64  # The starting one may overflow, as it is meant to.

_RATE = 0.1  # So large that a step, and the decay in it, stand out from the weight's rounding.
UPDATE_RTOL = 1e-3  # Of the change in each tensor.
_RTOL_OF_FUSED_STEP = 5e-2  # The graph optimizer may fuse a step and its gradient half differently.
_ROUNDINGS = 4
_LATER_STEP = 7
_SIGNED_SLOTS = ("momentum_buffer", "exp_avg", "grad_avg", "grad")
_LINEAR_SLOTS = (*_SIGNED_SLOTS, "exp_inf")


class UpdateCheck:
    """`model` is an update half. Each method yields the faults that it finds."""

    def __init__(self, model: ir.Model, weights: Mapping[str, Array], rng: np.random.Generator) -> None:
        self._transform, self._rng = manifest.read(model)[-1], rng
        assert self._transform.step is not None
        self._step, self._names = self._transform.step, self._transform.ports(Role.OPTIMIZER)
        self._inputs = {name_of(value): value for value in model.graph.inputs}
        self._start = state.fresh_optimizer_state(model)
        for name in [name for name in self._transform.ports(Role.NEXT) if name not in self._start]:
            self._start[name] = weights[name] if name in weights else self._random(name, -1, 1)

    def on_made_up_gradients(self, update: ModelFile) -> Iterator[str]:
        """Tiny ones show `eps`, large ones are clipped, and a NaN must change nothing."""
        size = sum(self._start[weight].size for weight in self._step.gradients)
        tiny = self._step.hyperparameters.get("eps") or 1e-3
        large = max(1, 10 * (self._transform.options["clip_norm"] or 0) / math.sqrt(size or 1))
        for label, setting, start, scale in (
            ("in the first update", PLAIN, self._due(self._start), tiny),
            ("in a later update", TUNED, self._due(self._later(large)), large),
            ("for a gradient that is not finite", PLAIN, self._due(self._later(1)), 1),
        ):
            cut = {name: self._random(name, -scale, scale) for name in self._step.gradients.values()}
            cut |= {name: self._random(name, 0.5, 2) for name in self._step.statistics.values()}
            if "not finite" in label:
                next(reversed([cut[name] for name in self._step.gradients.values()])).flat[-1:] = np.nan
            yield from self._faults(update, start | cut, start | cut, setting, label)

    def on_real_gradients(self, step: ModelFile, gradient: Gradients, batch: Mapping[str, Datum]) -> Iterator[str]:
        """`gradient` runs the step's gradient half, whose results have been verified."""
        batch = {name: datum for name, datum in batch.items() if name not in self._start}
        first = gradient({**batch, **self._start}, PLAIN)
        yield from self._faults(step, batch | self._start, self._start | first, PLAIN, "from the starting state")
        sizes = [norm(first[name].ravel()) / math.sqrt(first[name].size or 1) for name in self._step.gradients.values()]
        later = self._later(max(filter(math.isfinite, sizes), default=0) or 1)
        for setting, start, rtol in ((PLAIN, self._due(later), UPDATE_RTOL), (TUNED, later, _RTOL_OF_FUSED_STEP)):
            cut = gradient(batch | start, setting)
            yield from self._faults(step, batch | start, start | cut, setting, "from a later state", rtol)

    def _faults(
        self, file: ModelFile, feeds: State, known: State, setting: Setting, label: str, rtol: float = UPDATE_RTOL
    ) -> Iterator[str]:
        rate = dict.fromkeys(self._transform.ports(Role.LEARNING_RATE).values(), np.array(_RATE, np.float32))
        try:
            got = file.run(feeds | rate, setting)
            with np.errstate(all="ignore"):
                wanted, applies = next_state(self._transform, self._step, known, _RATE)
            (applied,) = self._transform.ports(Role.STEP_APPLIED).values()
            if got[applied] != applies:
                yield f"'{applied}' is {got[applied]} {label}"
            outputs = self._transform.ports(Role.NEXT)
            for name in self._start:
                if not _agrees(got[outputs[name]], wanted[name], known[name], rtol):
                    yield f"'{outputs[name]}' is not what {self._transform.options['optimizer']} gives {label}"
        except RunError as error:
            yield f"the model does not run {label}: {error}"
        except KeyError as error:
            yield f"the model lacks the state {error}"

    def _later(self, scale: float) -> State:
        """A state that gradients of about this size could have led to."""
        later = dict(self._start)
        shared = Slots(later, self._names, "optimizer")
        counters = {"step": _LATER_STEP, "seed": 5, "loss_scale": MODEST_LOSS_SCALE}
        for wanted, name in self._names.items():
            owner, _, slot = wanted.rpartition(".")
            if owner in self._step.gradients:
                low, high = (-0.5, 0.5) if slot in _SIGNED_SLOTS else (0.3, 1)
                unit = scale if slot in _LINEAR_SLOTS else scale**2
                later[name] = self._random(name, low * unit, high * unit)
        for slot, number in (counters | {"growth_tracker": GROWTH_INTERVAL - 1}).items():
            if slot in shared:
                shared[slot] = np.full_like(shared[slot], number)
        return later

    def _due(self, start: State) -> State:
        """The same, just before the batch that completes an accumulation."""
        shared = Slots(dict(start), self._names, "optimizer")
        if "accumulated" in shared:
            shared["accumulated"] = np.full_like(shared["accumulated"], self._transform.options["accumulate"] - 1)
        return shared.state

    def _random(self, name: str, low: float, high: float) -> Array:
        value = self._inputs[name]
        assert value.shape is not None and value.dtype is not None
        unit = self._rng.random(value.shape.numpy(), np.float32)
        return np.asarray(low + (high - low) * unit, value.dtype.numpy())


def _agrees(got: Array, wanted: Array, before: Array, rtol: float) -> bool:
    if (got.shape, got.dtype) != (before.shape, before.dtype):
        return False
    if got.dtype.kind != "f":
        return bool(np.array_equal(got, wanted))
    finite = np.isfinite(wanted)
    if not finite.all():  # Such as 0 / 0, with an eps of 0.
        got, wanted, before = got[finite], wanted[finite], before[finite]
    precision = np.finfo(got.dtype)
    rounding = float(precision.eps) * norm(wanted.ravel()) + float(precision.tiny) * math.sqrt(got.size)
    return norm(np.ravel(got - wanted)) <= rtol * norm(np.ravel(wanted - before)) + _ROUNDINGS * rounding
