"""What `verify` adds for a target: its limits, and a run on its own runtime where that is installed."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field, replace
from types import ModuleType

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import Setting
from onnx_autodiff.errors import UsageError
from onnx_autodiff.targets.target import Target
from onnx_autodiff.verification.bounded import ModelFile
from onnx_autodiff.verification.budget import Budget
from onnx_autodiff.verification.draws import is_random
from onnx_autodiff.verification.report import Check, Status, first_few
from onnx_autodiff.verification.values import Datum, distance


@dataclass(frozen=True)
class DerivedFile(ModelFile):
    """Takes the source's inputs. If the target has a runtime of its own, it keeps its latest run for that to repeat."""

    target: Target
    latest: list[dict[str, Datum]] = field(default_factory=list, compare=False)

    def run(self, feeds: dict[str, Datum], setting: Setting, budget: Budget | None = None) -> dict[str, Datum]:
        results = super().run(feeds := self.target.fed(feeds), setting, budget)
        if self.target.backend is not None:
            self.latest[:] = feeds, results
        return results


def backend_of(target: Target) -> ModuleType:
    """For `--device`. It refuses one that cannot be used."""
    if target.backend is None:
        raise UsageError("--device runs a model through PopART. Add --target popart.")
    backend = importlib.import_module(f"onnx_autodiff.backends.{target.backend}")
    backend.require()
    return backend


def target_checks(derived: ir.Model, file: DerivedFile, device: str | None, rtol: float) -> list[Check]:
    target, name = file.target, f"within {file.target.title}'s limits"
    if target.violations is None:
        return []
    if found := [str(replace(blocker, remedy="")).rstrip(". ") for blocker in target.violations(derived)]:
        return [Check(name, Status.FAIL, "; ".join(first_few(found)))]
    if device is None:
        return [Check(name, Status.PASS, f"this target is {target.caveat}" if target.caveat else "")]
    return [Check(name, Status.PASS), _compare_on_device(derived, file, device, rtol)]


def _compare_on_device(derived: ir.Model, file: DerivedFile, device: str, rtol: float) -> Check:
    name = f"same results on {device}"
    if is_random(derived):
        return Check(name, Status.INCONCLUSIVE, f"{file.target.title} and onnxruntime draw different random numbers")
    if not file.latest:
        return Check(name, Status.INCONCLUSIVE, "onnxruntime gave no results to compare with")
    feeds, expected = file.latest
    try:
        results = backend_of(file.target).run(file.path, feeds, list(expected), device)
    except RunError as error:
        return Check(name, Status.FAIL, str(error))
    # A scalar may come back with an axis.
    gaps = {key: distance(np.reshape(results[key], np.shape(wanted)), wanted) for key, wanted in expected.items()}
    worst = max(gaps, key=gaps.__getitem__)
    if gaps[worst] > rtol:
        return Check(name, Status.FAIL, f"'{worst}' differs from onnxruntime's by {gaps[worst]:.2g}", gaps[worst])
    return Check(name, Status.PASS, error=gaps[worst])
