"""The options for `grad` and `fit` that follow from the task and the model's size. The user's own come first."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_autodiff.data.encoder import Encoder
from onnx_autodiff.edits.head import Head, pooling_for
from onnx_autodiff.edits.outline import LOGITS
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.joining import IN_ENCODER
from onnx_autodiff.graph.load import working_copy
from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.graph.state import HEAD_WEIGHTS
from onnx_autodiff.options.declare import changed
from onnx_autodiff.options.losses import BALANCED, LOSSES
from onnx_autodiff.options.running import CPU
from onnx_autodiff.options.transforms import GradOptions
from onnx_autodiff.options.tuning import DISTILL, EMBED, GENERATING, TAG, FinetuneOptions
from onnx_autodiff.prepare.select import WEIGHTS
from onnx_autodiff.runtime.metrics import LOSS
from onnx_autodiff.runtime.ranks import launched
from onnx_autodiff.tuning.budget import Weights
from onnx_autodiff.tuning.datasets import balanced_weights
from onnx_autodiff.tuning.examples import Examples
from onnx_autodiff.tuning.subject import Subject
from onnx_autodiff.tuning.tasks import Task


@dataclass(frozen=True)
class Pace:
    """A run aims to see that many `examples`, in a number of `epochs` between these two."""

    learning_rate: float
    batch_size: int
    examples: int
    epochs: tuple[int, int]


_SMALL, _LARGE = Pace(3e-3, 32, 60_000, (5, 100)), Pace(1e-4, 16, 1_400, (2, 10))
_LANGUAGE = Pace(1e-3, 4, 400, (1, 20))
_FEW_EXAMPLES = 2000
_HEAD_RATE = 1e-3
# By a task's own loss: those that give the same metrics
_MEASURED_ALIKE = {
    "cross-entropy": ("cross-entropy", "focal"),
    "bce": ("bce", "binary-focal"),
    "mse": ("mse", "l1", "huber"),
    "contrastive": ("contrastive",),
    "causal-lm": ("causal-lm",),
}


@dataclass
class Recipe:
    """The keywords of `grad` and of `fit`."""

    grad: dict[str, Any]
    fit: dict[str, Any]


@dataclass(frozen=True)
class Case:
    """What a recipe follows from. `count` of the `examples` are for training."""

    task: Task
    subject: Subject
    teacher: Subject | None
    encoder: Encoder[Any]
    examples: Examples
    count: int
    options: FinetuneOptions


def recipe_for(case: Case) -> Recipe:
    task, teacher, options = case.task, case.teacher, case.options
    head = _head(task, case.subject, teacher, options)
    is_labelled = bool(task.width) and (teacher is None or task.loss == "cross-entropy")
    probes = head is not None and is_labelled and options["probe"] and options["state"] is None
    weights = _weights(case, head)
    selection = _selection(case, weights, head_may_do=probes and case.count < _FEW_EXAMPLES)
    is_adapted = bool("lora" in selection or options["lora"] or options["adapter"])
    pace = _pace(case, weights, is_copying=teacher is not None and head is None, is_adapted=is_adapted)
    rate = pace.learning_rate if options["learning_rate"] is None else options["learning_rate"]
    size, steps_per_update = _batches(case, options["batch_size"] or pace.batch_size)
    epochs = options["epochs"] or int(np.clip(round(pace.examples / case.count), *pace.epochs))

    grad: dict[str, Any] = {"optimizer": "adamw", "clip_norm": 1.0, "accumulate": steps_per_update, **selection}
    if not weights.is_small or steps_per_update > 1:
        grad["batchnorm"] = "frozen"  # A few small batches give worse statistics than the stored ones.
    if head is not None and (options["prepare_only"] or not probes) and 0 < rate < _HEAD_RATE:
        grad["rate_scale"] = dict.fromkeys(HEAD_WEIGHTS, _HEAD_RATE / rate)
    grad |= {option.name: options.get(option.name) for option in changed(GradOptions, options)}
    grad["loss"] = _losses(task, LOGITS if head else case.subject.output, teacher, options)
    if head is not None:
        grad |= {"head": head.outputs, "head_from": head.value, "head_pooling": head.pooling}
    if teacher is not None:
        grad["teacher"] = teacher.folder.file
    if options["class_weights"] == BALANCED:
        grad["class_weights"] = balanced_weights(case.examples, task)
    fit = {
        "learning_rate": rate,
        "batch_size": size,
        "epochs": epochs,
        "schedule": options["schedule"],
        "warmup": math.ceil(case.count / size) * epochs // 10 if options["warmup"] is None else options["warmup"],
        "metric": options["metric"] or (LOSS if teacher else task.metric),
        "patience": options["patience"] or max(3, epochs // 3),
        "probe": probes,
    }
    return Recipe(grad, fit)


def _weights(case: Case, head: Head | None) -> Weights:
    """With their costs for an example of the median length."""
    model, rows = working_copy(case.subject.outline.source), case.subject.fixed_batch or 1
    if head is not None:
        head.apply(model)
    typical, _ = case.examples.items[int(np.argsort(case.examples.lengths)[len(case.examples) // 2])]
    return Weights.of(model, case.encoder.arrays([max(typical, key=case.encoder.length)] * rows), rows / len(typical))


def _selection(case: Case, weights: Weights, *, head_may_do: bool) -> dict[str, Any]:
    options, has_device = case.options, case.options["provider"] != CPU
    is_adapted = options["lora"] or options["adapter"]
    is_chosen = options["wrt"] or options["freeze"] or is_adapted
    if not is_chosen and (adapted := _adapted(case, weights)):
        return {"lora": adapted, "straight_through": any(w.is_quantized and w.is_trainable for w in weights.all)}
    trained = weights.all if is_chosen else weights.affordable(has_device=has_device, head_may_do=head_may_do)
    is_int8 = [weight.is_quantized and weight.is_trainable for weight in trained]
    is_wanted = case.subject.outline.catalogue.select_quantized
    selection = {
        "freeze": [weight.name for weight in weights.all if weight not in trained and weight.is_trainable],
        "straight_through": any(is_int8),
        "requantize": any(is_int8) and not is_adapted and any(map(is_wanted, options["wrt"] or [WEIGHTS])),
    }
    return {name: chosen for name, chosen in selection.items() if chosen}


def _adapted(case: Case, weights: Weights) -> list[str]:
    """A quantized or large language model gets adapters on the matrices of its attention and its MLPs."""
    if case.task.name not in GENERATING or (
        weights.is_small and not any(weight.is_quantized for weight in weights.all)
    ):
        return []
    outline = case.subject.outline
    vocabulary = case.subject.sizes[-1]
    matrices = (layer for layer in outline.layers.values() if len(layer.shape) == 2 and layer is not outline.last_layer)
    if case.subject.kind == "audio" and case.options["provider"] == CPU:  # Its encoder would take nearly all the time.
        matrices = (layer for layer in matrices if IN_ENCODER not in layer.node.meta)
    return list(
        dict.fromkeys(
            layer.weight for layer in matrices if layer.shape[0] != vocabulary and layer.operand in outline.varying
        )
    )


def _head(task: Task, subject: Subject, teacher: Subject | None, options: FinetuneOptions) -> Head | None:
    """None if the model keeps its own."""
    outline, width, has_positions = subject.outline, task.width, task.name == TAG
    is_unlike = teacher is not None and (
        teacher.sizes != subject.sizes or len({*filter(None, map(_named, (teacher, subject)))}) > 1
    )
    if teacher is not None and task.name == DISTILL and is_unlike:
        width, has_positions = teacher.sizes[-1] or 0, len(teacher.sizes) > 1
    elif task.is_known and not is_unlike and not options["head"]:
        if options["head_from"] or options["head_pooling"]:
            raise UsageError("--head-from and --head-pooling need --head here, since the model would get no new one.")
        if task.name == EMBED and outline.gives_scores:
            raise UsageError(
                f"'{subject.output}' holds scores of classes, which are no embedding. Give an encoder, "
                "or give --head N for a new one of N numbers."
            )
        return None
    if options["head"] and width not in (0, options["head"]):
        raise UsageError(f"the data needs a head of {width:,} outputs. Leave out --head.")
    pooling = options["head_pooling"] or ("none" if has_positions else pooling_for(outline))
    head = Head.chosen(outline, options["head"] or width, options["head_from"], pooling)
    is_pooled = head.pooling != "none" or outline.facts(outline.values[head.value]).rank == 2
    if has_positions and is_pooled:
        raise UsageError("the head needs a vector for each token. Name a value that has them with --head-from.")
    if task.width and not (has_positions or is_pooled):
        raise UsageError("the data has one label for each example. Leave out --head-pooling none.")
    return head


def _named(model: Subject) -> tuple[str, ...]:
    return tuple(name.casefold() for name in model.classes or ())


def _losses(task: Task, output: str, teacher: Subject | None, options: FinetuneOptions) -> list[Any]:
    """Beside another loss, the task's own counts for nothing, and only gives the metrics."""
    chosen = options["loss"]
    given = [
        f"{output}={loss}" if isinstance(loss, str) and loss.partition("*")[0] in LOSSES else loss
        for loss in ([chosen] if callable(chosen) else chosen)
    ]
    if teacher is not None and not given:
        has_classes = teacher.classes or teacher.outline.gives_scores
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


def _pace(case: Case, weights: Weights, *, is_copying: bool, is_adapted: bool) -> Pace:
    if case.task.name in GENERATING and (is_adapted or not weights.is_small):
        return _LANGUAGE if is_adapted else replace(_LANGUAGE, learning_rate=2e-5)
    if weights.is_small:
        return replace(_SMALL, learning_rate=3e-4) if is_copying else _SMALL
    if is_adapted:
        return replace(_LARGE, learning_rate=5e-4)
    if is_copying:
        return replace(_LARGE, learning_rate=2e-5)
    if case.task.name == EMBED:
        return replace(_LARGE, learning_rate=5e-5, batch_size=32)
    return replace(_LARGE, learning_rate=3e-5) if case.subject.outline.has_class_token() else _LARGE


def _batches(case: Case, wanted: int) -> tuple[int, int]:
    """The examples in a step, and the steps in an update. Some models take only so many examples at a time."""
    if not (most := case.subject.fixed_batch or int(not case.encoder.can_pad)):
        return wanted, 1
    if case.task.name == EMBED:
        raise UsageError("--task embed needs a model that takes padded batches of any size. Export it so.")
    size = most * launched().size
    return size, max(round(min(wanted, case.count) / size), 1)
