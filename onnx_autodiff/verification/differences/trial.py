"""One set of inputs: the source, the derived model and the reference, each run on it."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.session import PLAIN, TUNED, Setting
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.verification.contract import Contract
from onnx_autodiff.verification.differences.inputs import Feeds, by_name
from onnx_autodiff.verification.differences.judge import Claim
from onnx_autodiff.verification.differences.objective import Objective
from onnx_autodiff.verification.reference.interpreter import Interpreter
from onnx_autodiff.verification.report import Check, Status
from onnx_autodiff.verification.values import (
    Datum,
    as_float,
    damping,
    distance,
    flatten,
    is_float,
    shape_of,
    tensors_in,
    unflatten,
)

Outputs = dict[Setting, dict[str, Datum]]


class Trial:
    def __init__(self, contract: Contract, interpreter: Interpreter, feeds: Feeds, rng: np.random.Generator) -> None:
        self.feeds, self._interpreter = feeds, interpreter
        self.record = interpreter.record(feeds)
        self._seeds = {value: self._seed(value, port, rng) for value, port in contract.seeds.items()}

    def objective(self) -> Objective:
        seeds = {value: flatten(as_float(seed)) for value, seed in self._seeds.items()}
        return Objective(self._interpreter, self.record, seeds)

    def anchored(self, anchors: dict[ir.Value, Array]) -> Trial:
        trial = copy.copy(self)
        trial.record = self._interpreter.record(self.feeds, anchors)
        return trial

    def feeds_for(self, contract: Contract) -> dict[str, Datum]:
        """The inputs of a model derived under `contract`."""
        seeds = {port: self._seeds[value] for value, port in contract.seeds.items() if port is not None}
        weights = {port: typed(self.record.values[value], value) for value, port in contract.weights.items()}
        feeds = by_name(self.feeds) | seeds | {port: weight.copy() for port, weight in weights.items()}
        kept = {name: datum for name, datum in feeds.items() if name not in contract.overrides}
        return kept | {name: datum for name, datum in contract.overrides.items() if datum is not None}

    def reference_faults(self, source: dict[str, Datum], outputs: list[ir.Value], rtol: float) -> Iterator[str]:
        """Integer outputs may differ where rounding breaks a tie, and no gradient depends on them."""
        for value in outputs:
            wanted = source[name_of(value)]
            if is_float(wanted) and (gap := distance(typed(self.record.values[value], value), wanted)) > rtol:
                yield f"the reference and onnxruntime disagree on the source's output '{value.name}'{_by(gap)}"

    def output_faults(self, contract: Contract, source: Outputs, derived: Outputs, rtol: float) -> Iterator[str]:
        exposed = {port: typed(self.record.values[value], value) for value, port in contract.exposed.items()}
        # The optimizer may change a quantized source's own outputs, and need not change both models alike.
        drift = max((distance(y, source[PLAIN][name]) for name, y in source[TUNED].items() if is_float(y)), default=0)
        for setting, outputs in derived.items():
            allowed = rtol + 2 * drift if setting.optimize else rtol
            for name, wanted in (exposed | source[setting]).items():
                if name not in outputs:
                    yield f"the source's output '{name}' is missing"
                elif (gap := distance(outputs[name], wanted)) > allowed:
                    yield f"'{name}' differs from the source's{_by(gap)}" + f", only with {setting}" * setting.optimize

    def claims(self, ports: dict[ir.Value, str], derived: Outputs) -> tuple[list[Claim], dict[ir.Value, Check]]:
        """The claimed gradients, and the verdicts on those that do not even have the right form."""
        results = {value: self._claim(value, port, derived) for value, port in ports.items()}
        malformed = {value: result for value, result in results.items() if isinstance(result, Check)}
        return [result for result in results.values() if isinstance(result, Claim)], malformed

    def _claim(self, value: ir.Value, port: str, derived: Outputs) -> Claim | Check:
        wanted = _form(self.record.values[value], facts_of(value).dtype.numpy())
        for outputs in derived.values():
            if port not in outputs:
                return Check(name_of(value), Status.FAIL, f"the output '{port}' is missing")
            if (got := _form(outputs[port])) != wanted:
                return Check(name_of(value), Status.FAIL, f"the gradient is {got}, but the value is {wanted}")
        return Claim(value, {setting: flatten(outputs[port]) for setting, outputs in derived.items()})

    def _seed(self, value: ir.Value, port: str | None, rng: np.random.Generator) -> Datum:
        output = self.record.values[value]
        y = flatten(output)
        flat: Array = np.ones(y.size) if port is None else rng.standard_normal(y.size) / damping(y)
        return typed(unflatten(flat, output), value)


def typed(datum: Datum, value: ir.Value) -> Datum:
    with np.errstate(over="ignore"):
        return as_float(datum, facts_of(value).dtype.numpy()) if facts_of(value).is_float else datum


def _form(datum: Datum, dtype: object = None) -> str:
    types = {str(dtype or tensor.dtype) for tensor in tensors_in(datum)}
    return f"{'/'.join(types)}{shape_of(datum)}"


def _by(gap: float) -> str:
    return f" by {gap:.2g}" if np.isfinite(gap) else ""
