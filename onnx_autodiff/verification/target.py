"""What `verify` adds for a target: its limits, and a run on its own runtime where that is installed."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import Overrun, RunError
from onnx_autodiff.backends.popart import Ipu
from onnx_autodiff.backends.session import Session, Setting
from onnx_autodiff.backends.worker import Job, backend_named, worker_of
from onnx_autodiff.errors import UsageError
from onnx_autodiff.options.declare import PathLike
from onnx_autodiff.targets.target import Target
from onnx_autodiff.verification.bounded import ModelFile, session_numbers
from onnx_autodiff.verification.budget import Budget
from onnx_autodiff.verification.draws import is_random
from onnx_autodiff.verification.report import Check, Status, first_few
from onnx_autodiff.verification.values import Datum, distance


@dataclass(frozen=True)
class DerivedFile(ModelFile):
    """Takes the source's inputs, and runs on `backend` if it has one. It keeps its latest run for an IPU to repeat."""

    target: Target
    backend: str | None
    session: int = field(default_factory=session_numbers.__next__)
    latest: list[dict[str, Datum]] = field(default_factory=list, compare=False)

    @property
    def runner(self) -> str:
        return super().runner if self.backend is None else self.target.title

    def run(self, feeds: dict[str, Datum], setting: Setting, budget: Budget | None = None) -> dict[str, Datum]:
        feeds = self.target.fed(feeds)
        results = super().run(feeds, setting, budget) if self.backend is None else self._on_backend(feeds, budget)
        if self.target.is_for_ipus:
            self.latest[:] = feeds, results
        return results

    def _on_backend(self, feeds: dict[str, Datum], budget: Budget | None) -> dict[str, Datum]:
        job = Job(self.session, self.path.absolute(), 0, budget.seconds if budget else math.inf, feeds, self.backend)
        try:
            return worker_of(os.getpid()).run(job)
        except Overrun as error:
            assert budget is not None
            raise budget.exceeded(in_time=True) from error


def backend_for(target: Target, provider: str | None) -> str | None:
    """The target's own runtime, unless the user has named a provider. It refuses one that is not installed."""
    if target.backend is None or provider is not None:
        return None
    backend_named(target.backend).require()
    return target.backend


def ipu_for(target: Target, device: str | None, python: PathLike | None) -> Ipu | None:
    if device is None and python is not None:
        raise UsageError("--sdk-python has no effect without --device. Add that, or leave it out.")
    if device is not None and not target.is_for_ipus:
        raise UsageError("--device runs a model through PopART. Add --target popart.")
    return None if device is None else Ipu.found(device, python)


def check_provider_is_used(file: ModelFile) -> None:
    """A model that does not load fails later, as a finding."""
    with contextlib.suppress(RunError):
        if not file.runtime.provider.is_cpu:
            Session(file.path, file.runtime).require_provider()


def target_checks(
    derived: ir.Model, file: DerivedFile, backend: str | None, ipu: Ipu | None, rtol: float
) -> Iterator[Check]:
    target, name = file.target, f"within {file.target.title}'s limits"
    if backend != file.backend:
        yield Check(f"runs on {target.title}", Status.INCONCLUSIVE, "it draws other random numbers than onnxruntime")
    elif backend is None and file.runtime.provider.is_cpu and (target.backend or target.provider):
        remedy = f"add --provider {target.provider}" if target.provider else "leave --provider out"
        yield Check("checked on the CPU only", Status.PASS, f"to run it on {target.title}, {remedy}")
    if target.violations is None:
        return
    if found := [str(replace(blocker, remedy="")).rstrip(". ") for blocker in target.violations(derived)]:
        yield Check(name, Status.FAIL, "; ".join(first_few(found)))
    elif ipu is None:
        yield Check(name, Status.PASS, f"this target is {target.caveat}" if target.caveat else "")
    else:
        yield from (Check(name, Status.PASS), _compare_on_device(derived, file, ipu, rtol))


def _compare_on_device(derived: ir.Model, file: DerivedFile, ipu: Ipu, rtol: float) -> Check:
    name = f"same results on {ipu.device}"
    if is_random(derived):
        return Check(name, Status.INCONCLUSIVE, f"{file.target.title} and onnxruntime draw different random numbers")
    if not file.latest:
        return Check(name, Status.INCONCLUSIVE, "onnxruntime gave no results to compare with")
    feeds, expected = file.latest
    try:
        results = ipu.run(file.path, feeds, list(expected))
    except RunError as error:
        return Check(name, Status.FAIL, str(error))
    # A scalar may come back with an axis.
    gaps = {key: distance(np.reshape(results[key], np.shape(wanted)), wanted) for key, wanted in expected.items()}
    worst = max(gaps, key=gaps.__getitem__)
    if gaps[worst] > rtol:
        return Check(name, Status.FAIL, f"'{worst}' differs from onnxruntime's by {gaps[worst]:.2g}", gaps[worst])
    return Check(name, Status.PASS, error=gaps[worst])
