"""Running a model file within a budget."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onnx_autodiff.backends.failures import Overrun, RunError
from onnx_autodiff.backends.session import PLAIN, Runtime, Session, Setting
from onnx_autodiff.backends.worker import Job, worker_of
from onnx_autodiff.verification.budget import Budget
from onnx_autodiff.verification.values import Datum

session_numbers = itertools.count()


class BoundedSession:
    """Any inputs run here first, since only a run tells how much memory and time the model asks for.

    With another provider, or custom kernels that may live in this process, only the time is limited.
    """

    def __init__(self, model: Path, runtime: Runtime, budget: Budget) -> None:
        self._budget = budget
        self._job = Job(next(session_numbers), model.absolute(), budget.bytes, budget.seconds, None)
        self._here = None if runtime == Runtime() else Session(model, runtime)
        if self._here is None:
            worker_of(os.getpid()).run(self._job)

    def run(self, feeds: Mapping[str, Datum]) -> dict[str, Datum]:
        try:
            if self._here is not None:
                return self._here.run_within(self._budget.seconds, feeds)
            return worker_of(os.getpid()).run(replace(self._job, feeds=feeds))
        except Overrun as error:
            raise self._budget.exceeded(in_time=error.in_time) from error


@dataclass(frozen=True)
class ModelFile:
    path: Path
    runtime: Runtime

    @property
    def runner(self) -> str:
        """What runs it, for a report."""
        return "onnxruntime" if self.runtime.provider.is_cpu else self.runtime.provider.name

    def run(self, feeds: dict[str, Datum], setting: Setting, budget: Budget | None = None) -> dict[str, Datum]:
        """In a fresh session, so that random nodes start from their seeds."""
        try:
            if budget is not None and setting == PLAIN:
                return BoundedSession(self.path, self.runtime, budget).run(feeds)
            return Session(self.path, self.runtime, self.runtime.options(setting)).run(feeds)
        except RunError as error:
            raise RunError(f"{error} ({setting})") from error
