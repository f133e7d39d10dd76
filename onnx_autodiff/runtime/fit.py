"""`fit`: a step model run over data, on every rank that was launched."""

from __future__ import annotations

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from onnx_autodiff import interrupts
from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.errors import AutodiffWarning, UsageError
from onnx_autodiff.graph.outputs import files_at
from onnx_autodiff.graph.state import StateFile
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import check_callback, documented, filled
from onnx_autodiff.options.running import DataLike, FitOptions
from onnx_autodiff.runtime.checkpoints import check_output, protected_files, starting_state, write_checkpoint
from onnx_autodiff.runtime.data import Batches, batches_of
from onnx_autodiff.runtime.evaluation import Evaluator, evaluator_for
from onnx_autodiff.runtime.progress import STEP_MODEL, Epoch, Position, Progress
from onnx_autodiff.runtime.ranks import Ranks, launched, shared
from onnx_autodiff.runtime.schedule import Schedule
from onnx_autodiff.runtime.step_model import StepLike, read_step
from onnx_autodiff.runtime.stepper import Stepper
from onnx_autodiff.runtime.trainer import stepper_for

_EPOCHS_SAVED_EACH, _SECONDS_UNSAVED = 100, 1


@dataclass(frozen=True)
class Fitted:
    """The trained state by input name, and every epoch, also those before a resume."""

    state: dict[str, Array]
    epochs: list[Epoch]


@documented(FitOptions)
def fit(
    model: StepLike,
    data: DataLike,
    *,
    progress: Callable[[Progress], None] | None = None,
    **options: Unpack[FitOptions],
) -> Fitted:
    """Train the step `model` on `data`. Under `mpiexec`, every rank calls this with the same arguments.

    Args:
        model: A step model, or the pair of halves that `grad(split=True)` returns.
        data: An `.npz` file, a folder of `.npy` files, arrays by input name, or an iterable of such batches.
        progress: Called on rank 0 after each step and each epoch.

    Raises:
        AutodiffError: A file or an option is bad, or the data does not fit the model.
        KeyboardInterrupt: After SIGINT or SIGTERM, once the state is in `output`.
    """
    ranks = launched()
    check_callback("progress", progress)
    with ranks.job():
        with ranks.failing_together():
            _check_options(options := filled(FitOptions, options), data)
            epochs, seed = options["epochs"], options["seed"]
            state, validation = options["state"], options["validation"]
            output, batch_size = None if options["output"] is None else Path(options["output"]), options["batch_size"]
            provider = Provider.chosen(options["provider"], options["provider_option"])
            runtime = Runtime(provider, threads=options["threads"] or ranks.threads)
            models = read_step(model)
            if output is not None and ranks.rank == 0:
                check_output(output, [*files_at(data, validation, state), *protected_files(model, models)])
        checkpoint = ranks.from_first(lambda: output if options["resume"] and output and output.exists() else None)
        start = ranks.from_first(lambda: starting_state(model, models, checkpoint or state, seed))

        with ranks.failing_together():
            stepper, record = stepper_for(models, start.arrays, runtime, ranks, options["batch_axis"]), start.progress
            del start  # The stepper has its own copies.
            evaluator, step = evaluator_for(model, stepper), stepper.signature.step
            batches = batches_of(data, "the data", stepper, evaluator, batch_size, ranks=ranks.size)
            given = options["learning_rate"]
            peak = step.hyperparameters["learning_rate"] if given is None else given
            rates = Schedule(
                options["schedule"], float(peak), options["warmup"], batches.length and batches.length * epochs
            )
            settings = {
                STEP_MODEL: stepper.signature.identity,
                **batches.identity,
                "--seed": seed or 0,
                "--shuffle": options["shuffle"],
                **rates.identity,
            }
            position = Position.resumed(record, settings, checkpoint) if checkpoint else Position(settings)
            validate = None if validation is None else _validator(validation, stepper, evaluator, batch_size, ranks)
        ranks.agree((step, settings, epochs, validate is None), "its model, its data or its options")

        run = _Run(stepper, ranks, batches, rates, position, output, progress if ranks.rank == 0 else None, epochs)
        with interrupts.deferred() as signals:
            while position.epoch.number <= epochs:
                order = (seed or 0, position.epoch.number) if options["shuffle"] else None
                run.train_epoch(order, options["checkpoint_every"], signals)
                run.end_epoch(validate() if validate else None, is_last=position.epoch.number == epochs)
        if skipped := sum(epoch.skipped for epoch in position.done):
            message = f"{skipped:,} of {position.steps:,} steps changed nothing, since their gradients were not finite."
            warnings.warn(message, AutodiffWarning, stacklevel=2)
        return Fitted({name: array.copy() for name, array in stepper.state.arrays().items()}, position.done)


def _check_options(options: FitOptions, data: DataLike) -> None:
    if options["output"] is None and (options["resume"] or options["checkpoint_every"]):
        raise UsageError("checkpoints need a file. Give `output`.")
    if options["epochs"] > 1 and any(isinstance(batches, Iterator) for batches in (data, options["validation"])):
        raise UsageError("an iterator lasts only one epoch. Give a list, or what can be iterated for each epoch.")


def _validator(
    data: DataLike, stepper: Stepper, evaluator: Callable[[], Evaluator], size: int | None, ranks: Ranks
) -> Callable[[], float]:
    """The ranks take whole batches in turn."""
    batches = batches_of(
        data, "the validation data", stepper, evaluator, stepper.layout.fixed or size, is_held_out=True
    )
    evaluator()  # It may refuse, and should do so before any training.

    def loss() -> float:
        own = itertools.islice(batches.shares(Ranks()), ranks.rank, None, ranks.size)
        return evaluator().loss((batch for batch, _ in own), ranks)

    return loss


@dataclass
class _Run:
    stepper: Stepper
    ranks: Ranks
    batches: Batches
    rates: Schedule
    position: Position
    output: Path | None
    progress: Callable[[Progress], None] | None
    epochs: int
    speed: float = 0
    saved_at: float = -math.inf

    def train_epoch(self, order: tuple[int, int] | None, checkpoint_every: int | None, signals: list[int]) -> None:
        position, started, examples = self.position, time.perf_counter(), 0
        for share, count in self.batches.shares(self.ranks, start=position.epoch.steps, order=order):
            if self.ranks.total([len(signals)]) != [0]:
                self._save()
                kept = f"{self.output} holds step {position.steps:,}. Go on with --resume." if self.output else ""
                raise shared(KeyboardInterrupt(kept))
            outcome = self.stepper.step(share, count, self.rates.rate(position.steps))
            position.add_step(outcome)
            examples += outcome.examples
            self.speed = examples / (time.perf_counter() - started)
            if checkpoint_every and position.steps % checkpoint_every == 0:
                self._save()
            self._report(position.epoch, is_complete=False)

    def end_epoch(self, validation_loss: float | None, *, is_last: bool) -> None:
        position = self.position
        position.end_epoch(validation_loss)
        self._check_learning(is_last=is_last)
        # A checkpoint lists every epoch. Once they are many and quick, writing it after each would take ever longer.
        is_due = len(position.done) <= _EPOCHS_SAVED_EACH or time.monotonic() - self.saved_at > _SECONDS_UNSAVED
        if position.applied and (is_last or is_due):
            self._save()
        self._report(position.done[-1], is_complete=True)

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
        if self.output is not None and self.ranks.rank == 0:
            source = self.stepper.signature.step.source
            write_checkpoint(StateFile(self.stepper.state.arrays(), source, self.position.record()), self.output)
            self.saved_at = time.monotonic()

    def _report(self, epoch: Epoch, *, is_complete: bool) -> None:
        if self.progress is not None:
            rate = self.rates.rate(self.position.steps - 1)
            self.progress(Progress(epoch, is_complete, self.batches.length, rate, self.speed, self.epochs))
