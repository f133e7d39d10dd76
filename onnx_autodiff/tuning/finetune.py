"""`finetune`: it reads the data, chooses a recipe, and chains `grad`, `fit` and `export`."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from onnx_autodiff.data.dataset import Dataset
from onnx_autodiff.data.documents import as_json
from onnx_autodiff.data.model_folders import CONFIG, TOKENIZER, locate
from onnx_autodiff.edits.trained import with_trained_state
from onnx_autodiff.errors import AutodiffWarning, UsageError, list_names
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.outputs import files_at
from onnx_autodiff.graph.state import HEAD_WEIGHTS, file_beside
from onnx_autodiff.options.declare import PathLike, check_callback, declared, documented, filled
from onnx_autodiff.options.running import FitOptions
from onnx_autodiff.options.tuning import FinetuneOptions
from onnx_autodiff.pipeline.commands import derive
from onnx_autodiff.runtime.fit import Fitted, train
from onnx_autodiff.runtime.metrics import Metrics
from onnx_autodiff.runtime.progress import Epoch, Progress
from onnx_autodiff.runtime.ranks import Ranks, launched
from onnx_autodiff.tuning import output
from onnx_autodiff.tuning.curves import curves_svg
from onnx_autodiff.tuning.datasets import dataset, split, targets_of
from onnx_autodiff.tuning.examples import Reader
from onnx_autodiff.tuning.recipe import Case, recipe_for
from onnx_autodiff.tuning.subject import Subject
from onnx_autodiff.tuning.tasks import task_of


@dataclass(frozen=True)
class Tuned:
    """What `finetune` returns. With `prepare_only` there are no epochs and no metrics.

    Attributes:
        files: Those that were written, the model first. Only rank 0 writes.
        notes: What was found, assumed and chosen.
        truncated: The number of texts that were too long.
        before: The metrics on the validation data before training.
        after: Those of the epoch that was `kept`, which is the written model.
    """

    task: str
    files: list[Path]
    notes: list[str]
    truncated: int
    before: Metrics = field(default_factory=dict)
    after: Metrics = field(default_factory=dict)
    kept: int | None = None
    epochs: list[Epoch] = field(default_factory=list)


@documented(FinetuneOptions)
def finetune(
    model: PathLike,
    data: PathLike,
    *,
    progress: Callable[[Progress], None] | None = None,
    **options: Unpack[FinetuneOptions],
) -> Tuned:
    """Tune `model` on `data`, and write a folder. Under `mpiexec`, every rank calls this with the same arguments.

    Args:
        model: An ONNX file, a folder laid out as on Hugging Face, or a name on its hub.
        data: A folder of `<class>/<image>`, or a CSV, TSV, JSON Lines or Parquet file.
        progress: Called on rank 0 after each step and each epoch.

    Raises:
        AutodiffError: A file, a row or an option is bad, or the data does not fit the model.
        KeyboardInterrupt: After SIGINT or SIGTERM, once the state is in the folder.
    """
    check_callback("progress", progress)
    return tune(model, data, options, progress, lambda job: None)


def tune(
    model: PathLike,
    data: PathLike,
    keywords: Mapping[str, object],
    progress: Callable[[Progress], None] | None,
    before_training: Callable[[Job], None],
) -> Tuned:
    ranks = launched()
    with ranks.job():
        with ranks.failing_together():
            job = Job(model, data, filled(FinetuneOptions, keywords), ranks)
            if ranks.rank == 0:
                before_training(job)
        with output.made(job.folder) if ranks.rank == 0 else contextlib.nullcontext():
            if job.options["prepare_only"]:
                return Tuned(job.task.name, ranks.from_first(job.write_step), job.notes, job.truncated)
            fitted = train(job.step, job.training, job.validation, job.fit_options(), progress, ranks)
            files = ranks.from_first(functools.partial(job.write_model, fitted))
    return Tuned(
        job.task.name,
        files,
        job.notes,
        job.truncated,
        fitted.before,
        fitted.kept.metrics,
        fitted.kept.number,
        fitted.epochs,
    )


class Job:
    """All that comes before the first step."""

    def __init__(self, model: PathLike, data: PathLike, options: FinetuneOptions, ranks: Ranks) -> None:
        self.options, data = options, declared(FinetuneOptions)["validation"].checked(data)
        self.subject = subject = Subject(locate(model, options["file"]))
        teacher = None if options["teacher"] is None else _teacher(options["teacher"], subject)
        inputs = {**(teacher.inputs if teacher and subject.kind == "text" else {}), **subject.inputs}
        reader = Reader(subject, inputs, data, options, is_taught=teacher is not None)
        self._files = reader.encoder.files()
        self.folder = Path(options["output"] or f"{subject.folder.stem}.tuned")
        if ranks.rank == 0:
            self._check_folder([subject.folder.file, Path(data), *files_at(options["validation"], options["state"])])

        examples = reader.read(reader.table)
        judge = teacher if teacher and teacher.sizes != subject.sizes else subject
        self.task = task = task_of(reader.task, examples, judge, is_whole=True, keeps_head=not _asks_for_head(options))
        held_out = None if options["validation"] is None else reader.read(reader.open(options["validation"]))
        parts = split(examples, task, options["seed"] or 0) if held_out is None else (np.arange(len(examples)),)
        if held_out is not None:
            task.check(held_out)
        if teacher and task.classes and not task.is_known:
            raise UsageError(f"the labels in {data} are not the teacher's classes. Give --task distill to ignore them.")
        self.recipe = recipe = recipe_for(
            Case(task, subject, teacher, reader.encoder, examples, len(parts[0]), options)
        )

        self.step, summary = derive("grad", subject.model, recipe.grad)
        for message in summary.warnings:
            warnings.warn(message, AutodiffWarning, stacklevel=4)
        targets = targets_of(self.step, manifest.read(self.step)[-1], task, inputs)
        whole = dataset(examples, task, reader.encoder, targets, options["ignore_index"])
        self.training: Dataset = whole.part(parts[0])
        self.validation = (
            whole.part(parts[-1])
            if held_out is None
            else dataset(held_out, task, reader.encoder, targets, options["ignore_index"])
        )

        self.truncated = reader.encoder.truncated
        trained = [(info.name, info.elements or 0) for info in summary.wrt]
        self.notes = [*self._found(), *reader.encoder.notes(), *summary.notes, *self._chosen(trained)]
        own = {"columns": reader.roles.used, "max_length": options["max_length"] or subject.stored.get("max_length")}
        self._files[CONFIG] = output.config_for(task, subject, teacher, "head" in recipe.grad, own)
        self._files[output.RECIPE] = as_json({manifest.KEY: 1, "task": task.name, **vars(recipe)})

    def fit_options(self) -> FitOptions:
        own = {name: value for name, value in self.options.items() if name in declared(FitOptions)}
        return filled(FitOptions, own | self.recipe.fit | {"output": self.folder / output.STATE})

    def write_step(self) -> list[Path]:
        return output.write(self.folder / output.STEP, self.step, self._files)

    def write_model(self, fitted: Fitted) -> list[Path]:
        model, _ = with_trained_state(self.subject.model, fitted.state, {})
        metrics = {
            "task": self.task.name,
            "before": fitted.before,
            "after": fitted.kept.metrics,
            "kept": fitted.kept.number,
            "epochs": [asdict(epoch) for epoch in fitted.epochs],
        }
        results = {output.METRICS: as_json(metrics), output.CURVES: curves_svg(fitted).encode()}
        return [*output.write(self.folder / output.MODEL, model, self._files | results), self.folder / output.STATE]

    def _check_folder(self, read: list[Path]) -> None:
        step = (output.STEP, file_beside(Path(output.STEP)).name)
        own = step if self.options["prepare_only"] else (output.MODEL, output.STATE, output.METRICS, output.CURVES)
        output.check_folder(self.folder, {*own, *self._files, CONFIG, output.RECIPE}, read)

    def _found(self) -> Iterator[str]:
        task, classes = self.task, f", with {len(self.task.classes):,} classes ({list_names(self.task.classes)})"
        yield (
            f"The task is {task.name}{classes * bool(task.classes)}{', several at once' * task.is_multi_label}. "
            f"{len(self.training):,} examples train, and {len(self.validation):,} validate."
        )
        if task.width and "head" not in self.recipe.grad:
            yield f"The model keeps its head, since the labels fit its output '{self.subject.output}'."

    def _chosen(self, trained: list[tuple[str, int]]) -> Iterator[str]:
        grad, fit = self.recipe.grad, self.recipe.fit
        frozen = (
            f" {len(grad['freeze']):,} earlier weights stay frozen, which --wrt changes."
            if "freeze" in grad and not self.options["freeze"]
            else ""
        )
        yield f"{len(trained):,} weights train, with {sum(size for _, size in trained):,} parameters.{frozen}"
        if grad.get("requantize"):
            yield "The 8-bit weights train as floats, and are rounded to 8 bits again."
        factor = (
            grad["rate_scale"][HEAD_WEIGHTS[0]] if "rate_scale" in grad and not self.options["rate_scale"] else None
        )
        head = f" ({fit['learning_rate'] * factor:g} for the head)" if factor else ""
        size = fit["batch_size"] * grad["accumulate"]
        yield (
            f"The optimizer is {grad['optimizer']}, at a learning rate of {fit['learning_rate']:g}{head}, on a "
            f"{fit['schedule']} schedule with {fit['warmup']:,} steps of warm-up. There are up to {fit['epochs']:,} "
            f"epochs in batches of {size:,}, and the best by {fit['metric']} is kept."
        )


def _asks_for_head(options: FinetuneOptions) -> bool:
    return bool(options["head"] or options["head_from"] or options["head_pooling"])


def _teacher(given: Any, student: Subject) -> Subject:
    teacher = Subject(locate(given, None))
    theirs, ours = (model.folder.settings(TOKENIZER).get("model", {}).get("vocab") for model in (teacher, student))
    if theirs and ours and theirs != ours:
        raise UsageError("--teacher has another tokenizer than the model, so they cannot share inputs. Choose another.")
    return teacher
