"""`fit`: a step model run over data, on every rank that was launched."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack

from onnx_autodiff import interrupts
from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.data.dataset import Dataset
from onnx_autodiff.errors import AutodiffWarning, UsageError
from onnx_autodiff.graph.outputs import files_at
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import check_callback, documented, filled
from onnx_autodiff.options.running import DataLike, FitOptions
from onnx_autodiff.runtime.checkpoints import check_output, protected_files, starting_state
from onnx_autodiff.runtime.data import batches_of
from onnx_autodiff.runtime.evaluation import Evaluator, evaluator_for
from onnx_autodiff.runtime.metrics import LOSS, Metrics, merit
from onnx_autodiff.runtime.probe import probe, probed_term
from onnx_autodiff.runtime.progress import STEP_MODEL, Epoch, Position, Progress
from onnx_autodiff.runtime.ranks import Ranks, launched
from onnx_autodiff.runtime.run import Run
from onnx_autodiff.runtime.schedule import Schedule
from onnx_autodiff.runtime.step_model import StepLike, read_step
from onnx_autodiff.runtime.stepper import Stepper
from onnx_autodiff.runtime.trainer import stepper_for


@dataclass(frozen=True)
class Fitted:
    """What `fit` returns.

    Attributes:
        state: The trained state, by input name.
        epochs: All of them, also those before a resume.
        before: The metrics on the validation data before training.
        kept: The epoch whose weights the state holds.
        compiled: The kinds of work that ran as kernels for this machine. With none, onnxruntime did it all.
    """

    state: dict[str, Array]
    epochs: list[Epoch]
    before: Metrics
    kept: Epoch
    compiled: list[str]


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
            checked = filled(FitOptions, options)
        return train(model, data, checked["validation"], checked, progress, ranks)


def train(
    model: StepLike,
    data: DataLike | Dataset,
    validation: DataLike | Dataset | None,
    options: FitOptions,
    progress: Callable[[Progress], None] | None,
    ranks: Ranks,
) -> Fitted:
    with ranks.failing_together():
        _check_options(options, data, validation)
        epochs, seed, state = options["epochs"], options["seed"], options["state"]
        output, batch_size = None if options["output"] is None else Path(options["output"]), options["batch_size"]
        provider = Provider.chosen(options["provider"], options["provider_option"])
        runtime = Runtime(provider, threads=options["threads"] or ranks.threads)
        models = read_step(model)
        if output is not None and ranks.rank == 0:
            check_output(output, [*files_at(data, validation, state), *protected_files(model, models)])
    checkpoint = ranks.from_first(lambda: output if options["resume"] and output and output.exists() else None)
    start = ranks.from_first(lambda: starting_state(model, models, checkpoint or state, seed))

    with ranks.failing_together():
        arrays, record = {**start.arrays, **(start.latest if checkpoint else {})}, start.progress
        stepper = stepper_for(models, arrays, runtime, ranks, options["batch_axis"], repeating=_repeating(data, ranks))
        evaluator, step = evaluator_for(model, stepper), stepper.signature.step
        batches = batches_of(data, "the data", stepper, evaluator, batch_size, ranks=ranks.size)
        given = options["learning_rate"]
        peak = step.hyperparameters["learning_rate"] if given is None else given
        rates = Schedule(
            options["schedule"], float(peak), options["warmup"], batches.length and batches.length * epochs
        )
        metric = options["metric"] or (LOSS if options["patience"] else None)
        settings = {
            STEP_MODEL: stepper.signature.identity,
            **batches.identity,
            "--seed": seed or 0,
            "--shuffle": options["shuffle"],
            "--metric": metric,
            **({"digest of the validation data": validation.digest} if isinstance(validation, Dataset) else {}),
            **rates.identity,
        }
        position = Position.resumed(record, settings, checkpoint) if checkpoint else Position(settings)
        kept = {name: start.arrays[name].copy() for name in stepper.signature.trained} if position.best(metric) else {}
        del start, arrays
        validate = None if validation is None else _validator(validation, stepper, evaluator, batch_size, metric, ranks)
        if options["probe"]:
            probed_term(stepper, evaluator())
    ranks.agree((step, settings, epochs, options["patience"], validate is None), "its model, its data or its options")

    run = Run(stepper, ranks, batches, rates, position, options, metric, kept, progress if ranks.rank == 0 else None)
    if validate and not checkpoint and not isinstance(validation, Iterator):
        position.before = validate()
    if options["probe"] and not checkpoint:
        probe(stepper, evaluator(), run.read_for_probe(), ranks)
        if validate and metric and not isinstance(validation, Iterator):
            position.probed = validate()
            run.keep()
    with interrupts.deferred() as signals:
        while not run.is_over():
            run.train_epoch(signals)
            run.end_epoch(validate() if validate else {})
    for message in _doubts(position, metric):
        warnings.warn(message, AutodiffWarning, stacklevel=3)
    final, epoch = stepper.state.arrays() | run.kept, position.best(metric) or position.done[-1]
    return Fitted(final, position.done, position.before, epoch, stepper.state.compiled)


def _repeating(data: DataLike | Dataset, ranks: Ranks) -> Literal["batches", "examples"] | None:
    """A rank meets other examples of an array in each epoch, and the caller's own batches may differ each time."""
    if isinstance(data, Dataset):
        return "batches"
    return "examples" if isinstance(data, str | os.PathLike | Mapping) and ranks.size == 1 else None


def _doubts(position: Position, metric: str | None) -> Iterator[str]:
    if skipped := sum(epoch.skipped for epoch in position.done):
        yield f"{skipped:,} of {position.steps:,} steps changed nothing, since their gradients were not finite."
    best, before = position.best(metric), position.before
    if metric and best and before and merit(best.metrics, metric)[0] < merit(before, metric)[0]:
        yield (
            f"training made the model worse: its {metric} on the validation data went from {before[metric]:.4g} to "
            f"{best.metrics[metric]:.4g} at best. Keep the original, or try a lower --learning-rate or more data."
        )


def _check_options(options: FitOptions, data: object, validation: object) -> None:
    if options["output"] is None and (options["resume"] or options["checkpoint_every"]):
        raise UsageError("checkpoints need a file. Give `output`.")
    if validation is None and (options["metric"] or options["patience"]):
        raise UsageError("--metric and --patience compare the epochs on held-out data. Give --validation.")
    if isinstance(data, Iterator) and options["probe"]:
        raise UsageError("--probe reads the data once more, and an iterator cannot. Give a list.")
    if options["epochs"] > 1 and any(isinstance(batches, Iterator) for batches in (data, validation)):
        raise UsageError("an iterator lasts only one epoch. Give a list, or what can be iterated for each epoch.")


def _validator(
    data: DataLike | Dataset,
    stepper: Stepper,
    evaluator: Callable[[], Evaluator],
    size: int | None,
    metric: str | None,
    ranks: Ranks,
) -> Callable[[], Metrics]:
    batches = batches_of(
        data, "the validation data", stepper, evaluator, stepper.layout.fixed or size, is_held_out=True
    )
    if metric not in (None, *(names := evaluator().names)):
        raise UsageError(f"--metric '{metric}' is not measured for this loss. Choose from {', '.join(names)}.")
    return lambda: evaluator().metrics(batches.whole(ranks), ranks)
