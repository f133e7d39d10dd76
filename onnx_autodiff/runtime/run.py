"""The epochs of a run: its steps, its checkpoints, and which epoch is kept."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.state import StateFile
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.running import FitOptions
from onnx_autodiff.runtime.batches import Batches
from onnx_autodiff.runtime.checkpoints import write_checkpoint
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.metrics import Metrics
from onnx_autodiff.runtime.progress import Epoch, Position, Progress
from onnx_autodiff.runtime.ranks import Ranks, shared
from onnx_autodiff.runtime.schedule import Schedule
from onnx_autodiff.runtime.stepper import Stepper

_EPOCHS_SAVED_EACH, _SECONDS_UNSAVED = 100, 1


@dataclass
class Run:
    """`kept` holds the weights and statistics of the best epoch by `metric`."""

    stepper: Stepper
    ranks: Ranks
    batches: Batches
    rates: Schedule
    position: Position
    options: FitOptions
    metric: str | None
    kept: dict[str, Array]
    progress: Callable[[Progress], None] | None
    started: float = 0
    examples: int = 0
    speed: float = 0
    saved_at: float = -math.inf

    def is_over(self) -> bool:
        done, best, patience = len(self.position.done), self.position.best(self.metric), self.options["patience"]
        return done >= self.options["epochs"] or bool(best and patience and done - best.number >= patience)

    def read_for_probe(self) -> Iterator[Batch]:
        for number, (share, count) in enumerate(self._timed(0), 1):
            yield from [share] if count else []
            self._report(Epoch(0, number), is_complete=False)

    def train_epoch(self, signals: list[int]) -> None:
        position, output, every = self.position, self.options["output"], self.options["checkpoint_every"]
        for share, count in self._timed(position.epoch.number):
            if self.ranks.total([len(signals)]) != [0]:
                self._save()
                kept = f"{output} holds step {position.steps:,}. Go on with --resume." if output else ""
                raise shared(KeyboardInterrupt(kept))
            position.add_step(self.stepper.step(share, count, self.rates.rate(position.steps)))
            if every and position.steps % every == 0:
                self._save()
            self._report(position.epoch, is_complete=False)

    def end_epoch(self, metrics: Metrics) -> None:
        position = self.position
        position.end_epoch(metrics)
        if position.best(self.metric) is position.done[-1]:
            self.keep()
        self._check_learning(is_last=self.is_over())
        # A checkpoint lists every epoch. Once they are many and quick, writing it after each would take ever longer.
        is_due = len(position.done) <= _EPOCHS_SAVED_EACH or time.monotonic() - self.saved_at > _SECONDS_UNSAVED
        if position.applied and (self.is_over() or is_due):
            self._save()
        self._report(position.done[-1], is_complete=True)

    def keep(self) -> None:
        self.kept = {name: array.copy() for name, array in self._trained().items()}

    def _timed(self, epoch: int) -> Iterator[tuple[Batch, int]]:
        """What is left of that epoch's batches."""
        order = (self.options["seed"] or 0, epoch) if self.options["shuffle"] else None
        self.started, self.examples = time.perf_counter(), 0
        for share, count in self.batches.shares(self.ranks, start=self.position.epoch.steps, order=order):
            self.examples += count * self.ranks.size
            yield share, count

    def _trained(self) -> dict[str, Array]:
        return {
            name: array for name, array in self.stepper.state.arrays().items() if name in self.stepper.signature.trained
        }

    def _check_learning(self, *, is_last: bool) -> None:
        position, signature = self.position, self.stepper.signature
        is_settling = "optimizer.loss_scale" in signature.following and not is_last
        if not position.applied and not position.done[-1].skipped:
            cause = "every label is ignored, or every position is padding. Check the targets and the mask"
        elif not position.applied and not is_settling:
            cause = "no step had finite gradients and statistics. Check the data for NaN and infinity"
            cause += ", and give batches of two or more" * bool(signature.step.statistics)
            cause += ", or train longer, since float16 skips its first few steps" * (
                "optimizer.loss_scale" in signature.following
            )
        elif is_last and position.applied < (needed := signature.record.options["accumulate"]):
            cause = f"--accumulate {needed} needs more than these {position.applied} batches. Train for more epochs"
        else:
            return
        raise shared(UsageError(f"training changed nothing: {cause}."))

    def _save(self) -> None:
        if (output := self.options["output"]) is not None and self.ranks.rank == 0:
            position, best = self.position, self.position.best(self.metric)
            has_moved_on = best and (best.number < len(position.done) or position.epoch.steps)
            arrays, source = self.stepper.state.arrays() | self.kept, self.stepper.signature.step.source
            write_checkpoint(
                StateFile(arrays, source, position.record(), latest=self._trained() if has_moved_on else {}),
                Path(output),
            )
            self.saved_at = time.monotonic()

    def _report(self, epoch: Epoch, *, is_complete: bool) -> None:
        if not is_complete:
            self.speed = self.examples / (time.perf_counter() - self.started)
        if self.progress is not None:
            rate, before = self.rates.rate(max(self.position.steps - 1, 0)), self.position.before
            self.progress(
                Progress(epoch, is_complete, self.batches.length, rate, self.speed, self.options["epochs"], before)
            )
