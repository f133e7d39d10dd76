"""The options for `grad` and `fit` that follow from the task and the model's size. The user's own come first."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnx_autodiff.edits.head import LOGITS, Head, pooling_for
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.load import working_copy
from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.graph.state import HEAD_WEIGHTS
from onnx_autodiff.options.declare import changed
from onnx_autodiff.options.losses import BALANCED, LOSSES
from onnx_autodiff.options.running import CPU
from onnx_autodiff.options.transforms import GradOptions
from onnx_autodiff.options.tuning import DISTILL, EMBED, TAG, FinetuneOptions
from onnx_autodiff.runtime.metrics import LOSS
from onnx_autodiff.runtime.ranks import launched
from onnx_autodiff.tuning.budget import Weights
from onnx_autodiff.tuning.datasets import balanced_weights
from onnx_autodiff.tuning.examples import Examples, Reader
from onnx_autodiff.tuning.subject import Subject
from onnx_autodiff.tuning.tasks import Task


@dataclass(frozen=True)
class Pace:
    """A run aims to see that many `examples`, in a number of `epochs` between these two."""

    learning_rate: float
    batch_size: int
    examples: int
    epochs: tuple[int, int]


_SMALL_MODEL = Pace(3e-3, 32, 60_000, (5, 100))
_ADAPTED = Pace(5e-4, 16, 1_800, (2, 10))
_PRETRAINED = Pace(1e-4, 16, 1_800, (2, 10))
_EMBEDDING = Pace(5e-5, 32, 1_800, (2, 10))
_COPYING = Pace(2e-5, 16, 1_800, (2, 10))  # From a teacher that the model already resembles
_HEAD_RATE = 1e-3
# By a task's own loss: those that give the same metrics
_MEASURED_ALIKE = {
    "cross-entropy": ("cross-entropy", "focal"),
    "bce": ("bce", "binary-focal"),
    "mse": ("mse", "l1", "huber"),
    "contrastive": ("contrastive",),
}


@dataclass
class Recipe:
    """The keywords of `grad` and of `fit`."""

    grad: dict[str, Any]
    fit: dict[str, Any] = field(default_factory=dict)


def recipe_for(
    task: Task,
    subject: Subject,
    teacher: Subject | None,
    reader: Reader,
    examples: Examples,
    count: int,
    options: FinetuneOptions,
) -> Recipe:
    """`count` of the `examples` are for training."""
    given: Mapping[str, Any] = options
    grad = {"optimizer": "adamw", "clip_norm": 1.0} | {
        option.name: given[option.name] for option in changed(GradOptions, given)
    }
    model, head = working_copy(subject.outline.source), _head(task, subject, teacher, options)
    if head is not None:
        head.apply(model)
        grad |= {"head": head.outputs, "head_from": head.value, "head_pooling": head.pooling}
    grad["loss"] = _losses(task, LOGITS if head else subject.output, teacher, options)
    if teacher is not None:
        grad["teacher"] = teacher.folder.file
    if options["class_weights"] == BALANCED:
        grad["class_weights"] = balanced_weights(examples, task)

    rows = subject.fixed_batch or 1
    typical, _ = examples.items[int(np.argsort(examples.lengths)[len(examples) // 2])]
    longest = max(typical, key=reader.encoder.length)
    weights = Weights.of(model, reader.encoder.arrays([longest] * rows), rows / len(typical))
    is_chosen = bool(options["wrt"] or options["freeze"] or options["lora"])
    trained = weights.all if is_chosen else weights.affordable(has_device=options["provider"] != CPU)
    if frozen := [weight.name for weight in weights.all if weight not in trained and weight.is_trainable]:
        grad["freeze"] = frozen
    if any(weight.is_quantized and weight.is_trainable for weight in trained):
        grad["straight_through" if is_chosen else "requantize"] = True
    if not weights.is_small:
        grad.setdefault("batchnorm", "frozen")  # A few small batches give worse statistics than the stored ones.

    pace = _pace(task, weights, is_copying=teacher is not None and head is None, is_adapted=bool(options["lora"]))
    rate = pace.learning_rate if options["learning_rate"] is None else options["learning_rate"]
    if head is not None and not options["rate_scale"] and 0 < rate < _HEAD_RATE:
        grad["rate_scale"] = dict.fromkeys(HEAD_WEIGHTS, _HEAD_RATE / rate)
    size = _batch_size(pace, task, subject, reader, options, grad)
    epochs = options["epochs"] or int(np.clip(round(pace.examples / count), *pace.epochs))
    is_unlabelled = teacher is not None and task.loss != "cross-entropy"  # The teacher then gives every target.
    fit = {
        "learning_rate": rate,
        "batch_size": size,
        "epochs": epochs,
        "schedule": options["schedule"],
        "warmup": math.ceil(count / size) * epochs // 10 if options["warmup"] is None else options["warmup"],
        "metric": options["metric"] or (LOSS if teacher else task.metric),
        "patience": options["patience"] or max(3, epochs // 3),
        "probe": options["probe"]
        and head is not None
        and options["state"] is None
        and bool(task.width)
        and not is_unlabelled,
    }
    return Recipe(grad, fit)


def _head(task: Task, subject: Subject, teacher: Subject | None, options: FinetuneOptions) -> Head | None:
    """None if the model keeps its own."""
    outline, width = subject.outline, task.width
    if teacher is not None and task.name == DISTILL and teacher.sizes != subject.sizes:
        width, has_positions = teacher.sizes[-1] or 0, len(teacher.sizes) > 1
    elif (task.is_known and (teacher is None or teacher.sizes == subject.sizes)) and not options["head"]:
        if options["head_from"] or options["head_pooling"]:
            raise UsageError("--head-from and --head-pooling need --head here, since the model would get no new one.")
        return None
    else:
        has_positions = task.name == TAG
    if options["head"] and width not in (0, options["head"]):
        raise UsageError(f"the data needs a head of {width:,} outputs. Leave out --head.")
    pooling = options["head_pooling"] or ("none" if has_positions else pooling_for(outline))
    head = Head.chosen(outline, options["head"] or width, options["head_from"], pooling)
    if has_positions and outline.facts(outline.values[head.value]).rank == 2:
        raise UsageError(f"'{head.value}' has no vector for each token. Name a value that has with --head-from.")
    return head


def _losses(task: Task, output: str, teacher: Subject | None, options: FinetuneOptions) -> list[Any]:
    """Beside another loss, the task's own counts for nothing, and only gives the metrics."""
    chosen = options["loss"]
    given = [
        f"{output}={loss}" if isinstance(loss, str) and loss.partition("*")[0] in LOSSES else loss
        for loss in ([chosen] if callable(chosen) else chosen)
    ]
    if teacher is not None and not given:
        has_classes = teacher.classes or teacher.output == LOGITS or teacher.scores is Scores.PROBABILITIES
        is_distribution = (
            has_classes and teacher.sizes[-1] != 1 and task.loss != "bce" and teacher.scores is not Scores.SIGMOIDS
        )
        given = [f"{output}={'kl' if is_distribution else 'mse'}"]
    is_measured = any(isinstance(loss, str) and _kind(loss) in _MEASURED_ALIKE[task.loss] for loss in given)
    if task.name == DISTILL or is_measured or (teacher and task.loss in ("bce", "mse")):
        return given
    return [*given, f"{output}={task.loss}{'*0' * bool(given)}"]


def _kind(loss: str) -> str:
    return loss.rpartition("=")[2].partition("*")[0]


def _pace(task: Task, weights: Weights, *, is_copying: bool, is_adapted: bool) -> Pace:
    if is_copying:
        return replace(_SMALL_MODEL, learning_rate=3e-4) if weights.is_small else _COPYING
    if weights.is_small:
        return _SMALL_MODEL
    return _ADAPTED if is_adapted else _EMBEDDING if task.name == EMBED else _PRETRAINED


def _batch_size(
    pace: Pace, task: Task, subject: Subject, reader: Reader, options: FinetuneOptions, grad: dict[str, Any]
) -> int:
    """A model that takes only so many examples at a time gathers the gradients of several steps."""
    wanted, most = options["batch_size"] or pace.batch_size, subject.fixed_batch or (not reader.encoder.can_pad)
    if not most:
        return wanted
    if task.name == EMBED:
        raise UsageError("--task embed needs a model that takes padded batches of any size. Export it so.")
    size = most * launched().size
    if wanted > size:
        grad.setdefault("accumulate", round(wanted / size))
        grad.setdefault("batchnorm", "frozen")
    return size
