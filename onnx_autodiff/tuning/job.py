"""All that `finetune` does before the first step, and what it writes after the last."""

from __future__ import annotations

import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import numpy as np

from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.data.documents import as_json
from onnx_autodiff.data.generation import GenerationEncoder
from onnx_autodiff.data.model_folders import CONFIG, locate
from onnx_autodiff.edits.parts import with_state_in_parts
from onnx_autodiff.edits.trained import with_trained_state
from onnx_autodiff.errors import AutodiffWarning, UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.folders import parts_beside
from onnx_autodiff.graph.outputs import files_at
from onnx_autodiff.graph.state import HEAD_WEIGHTS, file_beside
from onnx_autodiff.options.declare import PathLike, declared, filled
from onnx_autodiff.options.running import FitOptions
from onnx_autodiff.options.tuning import CAUSAL_LM, REGRESS, FinetuneOptions
from onnx_autodiff.pipeline.commands import derive
from onnx_autodiff.runtime.fit import Fitted
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.tuning import output
from onnx_autodiff.tuning.curves import curves_svg
from onnx_autodiff.tuning.datasets import answers_of, dataset, split, targets_of
from onnx_autodiff.tuning.examples import Examples, Reader
from onnx_autodiff.tuning.measuring import check_is_causal, measure
from onnx_autodiff.tuning.notes import notes_on
from onnx_autodiff.tuning.recipe import Case, recipe_for
from onnx_autodiff.tuning.roles import FEATURES
from onnx_autodiff.tuning.subject import Subject
from onnx_autodiff.tuning.tasks import Task, task_of

_TRIED = 256  # Examples
_FAR_OFF = 3  # Times the error of always predicting the median


class Job:
    def __init__(self, model: PathLike, data: PathLike, options: FinetuneOptions, ranks: Ranks) -> None:
        self.options, data = options, declared(FinetuneOptions)["validation"].checked(data)
        self.subject = subject = Subject(locate(model, options["file"]))
        self._parts = parts_beside(subject.folder.file)
        teacher = None if options["teacher"] is None else Subject(locate(cast(PathLike, options["teacher"]), None))
        inputs = {**(teacher.inputs if teacher and subject.kind == "text" else {}), **subject.inputs}
        # New data may have other roles, but a model for tables takes its columns in the order that it learnt.
        features = {role: names for role, names in subject.stored.get("columns", {}).items() if role == FEATURES}
        reader = Reader(subject, inputs, data, options, columns=features, is_taught=teacher is not None)
        encoder, self.folder = reader.encoder, Path(options["output"] or f"{subject.folder.stem}.tuned")
        self._files = encoder.files() | (subject.folder.genai_files(output.MODEL) if reader.task == CAUSAL_LM else {})
        if teacher is not None:
            encoder.check_suits(teacher.folder)
        if ranks.rank == 0:
            models = [model.folder.file for model in (subject, teacher) if model]
            self._check_folder([*models, Path(data), *files_at(options["validation"], options["state"])])

        if isinstance(encoder, GenerationEncoder):
            check_is_causal(subject, encoder)
        examples = reader.read(reader.table)
        self.task = task = _task(reader, examples, subject, teacher, options)
        held_out = None if options["validation"] is None else reader.read(reader.open(options["validation"]))
        if held_out is None:
            training, validating = split(examples, task, options["seed"] or 0)
        else:
            task.check(held_out)
            training, validating = np.arange(len(examples)), np.arange(len(held_out))
        case = Case(task, subject, teacher, encoder, examples, len(training), options)
        self.recipe = recipe = recipe_for(case)

        self.step, summary = derive("grad", subject.model, recipe.grad)
        for message in summary.warnings:
            warnings.warn(message, AutodiffWarning, stacklevel=4)
        recipe.fit["probe"] &= {info.name for info in summary.wrt}.issuperset(HEAD_WEIGHTS)
        targets = targets_of(self.step, manifest.read(self.step)[-1], task, inputs)
        self.training, self.validation = (
            dataset(own, task, encoder, targets, options["ignore_index"]).part(chosen)
            for own, chosen in ((examples, training), (held_out or examples, validating))
        )

        self.truncated, self.notes = encoder.truncated, list(notes_on(case, len(validating), recipe, summary))
        own = {name: options.get(name) or subject.stored.get(name) for name in ("max_length", "language")}
        own["columns"] = reader.roles.used
        self._files[CONFIG] = output.config_for(task, subject, teacher, "head" in recipe.grad, own)
        self._files[output.RECIPE] = as_json({manifest.KEY: 1, "task": task.name, **vars(recipe)})

    def fit_options(self) -> FitOptions:
        own = {name: value for name, value in self.options.items() if name in declared(FitOptions)}
        return filled(FitOptions, own | self.recipe.fit | {"output": self.folder / output.STATE})

    def write_step(self) -> list[Path]:
        return output.write(self.folder, {output.STEP: self.step}, self._files)

    def write_model(self, fitted: Fitted) -> list[Path]:
        model, _ = with_trained_state(self.subject.model, fitted.state, {})
        models = with_state_in_parts(self.subject.model, self._parts, fitted.state) if self._parts else {}
        metrics = {
            "task": self.task.name,
            "before": fitted.before,
            "after": fitted.kept.metrics,
            "kept": fitted.kept.number,
            "epochs": [asdict(epoch) for epoch in fitted.epochs],
        }
        results = {output.METRICS: as_json(metrics), output.CURVES: curves_svg(fitted).encode()}
        files = output.write(self.folder, models or {output.MODEL: model}, self._files | results)
        return [*files, self.folder / output.STATE]

    def _check_folder(self, read: list[Path]) -> None:
        models = [part.name for part in self._parts] or [output.MODEL]
        step = (output.STEP, file_beside(Path(output.STEP)).name)
        own = step if self.options["prepare_only"] else (*models, output.STATE, output.METRICS, output.CURVES)
        output.check_folder(self.folder, {*own, *self._files, CONFIG, output.RECIPE}, read)


def _task(
    reader: Reader, examples: Examples, subject: Subject, teacher: Subject | None, options: FinetuneOptions
) -> Task:
    judge = teacher if teacher and (teacher.classes or teacher.sizes != subject.sizes) else subject
    asks_for_head = options["head"] or options["head_from"] or options["head_pooling"]
    task = task_of(reader.task, examples, judge, is_whole=True, keeps_head=bool(teacher or not asks_for_head))
    if teacher and task.classes and not task.is_known:
        raise UsageError(
            f"the labels in {examples.table.path} are not the teacher's. Give --task distill to ignore them."
        )
    if task.name == REGRESS and task.is_known and not teacher and subject.outline.last_layer:
        # A model that is far off predicts something else, or in other units.
        amounts = answers_of(examples, task)(np.arange(len(examples)))
        error = measure(subject, task, examples, reader.encoder, Runtime(), size=None, most=_TRIED)["mean_error"]
        return replace(task, is_known=error <= _FAR_OFF * np.abs(amounts - np.median(amounts, 0)).mean())
    return task
