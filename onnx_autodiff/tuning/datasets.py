"""The examples as a `Dataset` for one model's inputs, and setting some of them aside."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.data.dataset import Dataset
from onnx_autodiff.data.encoder import Encoder
from onnx_autodiff.data.text import TextEncoder
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph.manifest import Role, Transform, split_term
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.tuning import DISTILL, EMBED, REGRESS
from onnx_autodiff.training.kinds import CONTRASTIVE
from onnx_autodiff.tuning.examples import Examples
from onnx_autodiff.tuning.tasks import Task, values_of

_HELD_OUT = 0.1
_NAMES_FOR_LABELS = ("target", "label", "labels")


def targets_of(model: ir.Model, record: Transform, task: Task, made: Mapping[str, object]) -> dict[str, bool]:
    """The inputs that take the labels, and whether each takes floats. The encoder has `made` the others."""
    kinds = (split_term(text)[1] for text in record.options["loss"])
    own = {term.target for term, kind in zip(record.terms, kinds) if (kind == CONTRASTIVE) == (task.name == EMBED)}
    own = (
        set()
        if task.name == DISTILL
        else own.union(_NAMES_FOR_LABELS if any(t.loss_model for t in record.terms) else ())
    )
    names = [port.name for port in record.inputs if port.role is Role.TARGET and port.name not in made]
    if unknown := [name for name in names if not {name, name.rstrip(string.digits)} & own]:
        raise UsageError(
            f"the loss takes '{unknown[0]}', which the data does not give. A function gets the labels "
            "if it calls them target. For other inputs, use `grad` and `fit`."
        )
    return {str(x.name): bool(x.dtype and x.dtype.is_floating_point()) for x in model.graph.inputs if x.name in names}


def dataset(
    examples: Examples, task: Task, encoder: Encoder[object], targets: Mapping[str, bool], ignored: int
) -> Dataset:
    answers = answers_of(examples, task)

    def batch(chosen: Array) -> dict[str, Array]:
        read = [examples.items[index] for index in chosen]
        arrays = encoder.arrays([item for items, _ in read for item in items])
        if not targets:
            return arrays
        if (tokens := encoder.tokens_to_learn([items[0] for items, _ in read], ignored)) is not None:
            labels = tokens
        elif isinstance(encoder, TextEncoder) and read[0][1]:
            tagged = [
                [ignored if word < 0 else task.class_of(tags[word]) or 0 for word in items[0].words]
                for items, tags in read
            ]
            labels = encoder.padded(tagged, ignored)
        else:
            labels = answers(chosen)
        is_index = bool(task.classes) and not task.is_multi_label
        rows = (
            (np.equal.outer(labels, range(task.width)) if task.width > 1 else labels[..., None]) if is_index else labels
        )
        return arrays | {name: rows if takes_floats else labels for name, takes_floats in targets.items()}

    return Dataset(np.asarray(examples.lengths), batch, examples.digest)


def answers_of(examples: Examples, task: Task) -> Callable[[Array], Array]:
    if task.name == EMBED:
        return _groups(examples).__getitem__
    values = values_of(examples) if task.name == REGRESS else {}

    def answers(chosen: Array) -> Array:
        labels = [[label] if isinstance(label := examples.labels[index], str) else label for index in chosen]
        if task.name == REGRESS:
            return np.array([[values[name] for name in label] for label in labels])
        classes = [[task.class_of(name) or 0 for name in label] for label in labels]
        return np.array(
            [np.isin(range(task.width), own) for own in classes] if task.is_multi_label else np.ravel(classes)
        )

    return answers


def _groups(examples: Examples) -> Array:
    """Pairs that share a text are no negatives for each other."""
    first: dict[int, int] = {}
    groups = np.zeros(len(examples), int)
    for index, keys in enumerate(zip(*examples.keys)):
        groups[index] = min(first.get(key, index) for key in keys)
        first |= dict.fromkeys(keys, int(groups[index]))
    return groups


def split(examples: Examples, task: Task, seed: int) -> tuple[Array, Array]:
    """A tenth of each class is held out, but never its last example. Equal inputs stay together."""
    _, firsts, inputs = np.unique(examples.keys[0], return_index=True, return_inverse=True)
    strata = defaultdict(list)
    rng = np.random.default_rng(seed)
    for unique in rng.permutation(len(firsts)):
        is_class = task.classes and examples.labels and not task.is_multi_label
        strata[examples.labels[firsts[unique]] if is_class else None].append(unique)
    turns = [((rank + 0.5) / len(own), unique) for own in strata.values() for rank, unique in enumerate(own[:-1])]
    if not turns:
        raise FileError(
            f"{examples.table.path} has too few examples to hold some out. Give more, or give --validation."
        )
    is_held = np.isin(inputs, [unique for _, unique in sorted(turns)[: max(round(len(firsts) * _HELD_OUT), 1)]])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def balanced_weights(examples: Examples, task: Task) -> list[float]:
    """With these, every class counts as much as any other. For several labels, its yes counts as much as its no."""
    if not task.classes:
        raise UsageError(f"--class-weights is for classes, and the task is {task.name}. Leave it out.")
    labels = examples.labels or (examples.items[index][1] for index in range(len(examples)))
    found = [task.class_of(name) or 0 for label in labels for name in ([label] if isinstance(label, str) else label)]
    counts = np.bincount(found, minlength=max(task.width, 2))
    if task.loss == "bce":
        return list(map(float, (np.maximum(len(examples) - counts, 1) / np.maximum(counts, 1))[-task.width :]))
    return list(map(float, np.where(counts, len(found) / np.count_nonzero(counts) / np.maximum(counts, 1), 1)))
