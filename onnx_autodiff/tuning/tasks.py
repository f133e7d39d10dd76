"""What the labels say the task is, which classes there are, and whether they are the model's own."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx_autodiff.data.cells import readings
from onnx_autodiff.errors import FileError, UsageError, list_names
from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.options.tuning import CLASSIFY, DISTILL, EMBED, GENERATING, REGRESS, TAG, UNLABELLED
from onnx_autodiff.tuning.examples import Examples
from onnx_autodiff.tuning.roles import LABEL
from onnx_autodiff.tuning.subject import Subject

_INTEGER = re.compile(r"-?\d+")
_MOSTLY = 0.9
_MISSING_AMONG_NUMBERS = ("NA", "None", "?", "-")
_MOST_RATINGS = 20


@dataclass(frozen=True)
class Task:
    """`width` is the number of outputs. `index` has the class of each label, and `is_known` if the model has them."""

    name: str
    width: int = 0
    classes: Sequence[str] = ()
    index: Mapping[str, int] = field(default_factory=dict)
    is_known: bool = True
    is_multi_label: bool = False

    @property
    def loss(self) -> str:
        if self.name in (CLASSIFY, TAG):
            return "bce" if self.is_multi_label or self.width == 1 else "cross-entropy"
        return {EMBED: "contrastive", **dict.fromkeys(GENERATING, "causal-lm")}.get(self.name, "mse")

    @property
    def metric(self) -> str:
        by_name = {REGRESS: "mean_error", EMBED: "recall_at_1", DISTILL: "loss"}
        by_name |= dict.fromkeys(GENERATING, "perplexity")
        return by_name.get(self.name, "f1" if self.is_multi_label else "accuracy")

    def check(self, examples: Examples) -> None:
        """For held-out data, whose labels must be among the classes."""
        if not self.classes:
            return
        _spell_out_multi_hot(examples)
        if not self.is_multi_label and any(isinstance(label, tuple) for label in examples.labels):
            raise FileError(f"{examples.table.path} has lists of labels, and the training data has not. Give one each.")
        for label, place in examples.places.items():
            if self.class_of(label) is None:
                raise FileError(
                    f"{place}: the label '{label}' is none of the training data's, {list_names(self.classes)}. "
                    "Correct it, or add examples of it to the training data."
                )

    def class_of(self, label: str) -> int | None:
        return self.index.get(label, self.index.get(label.casefold()))


def task_of(name: str | None, examples: Examples, model: Subject, *, is_whole: bool, keeps_head: bool = True) -> Task:
    """`is_whole`: the examples are meant to have every class. Without that, any of the model's will do."""
    if name in UNLABELLED:
        return Task(name)
    name = name or _inferred(examples, model, is_whole=is_whole)
    if name == REGRESS:
        widths = {len(label) if isinstance(label, tuple) else 1 for label in examples.labels}
        if len(widths) > 1:
            raise FileError(f"the labels in {examples.table.path} have unequal lengths. Give each as many numbers.")
        is_known = model.width(has_positions=False) in widths and model.scores is Scores.LOGITS and not model.classes
        return Task(name, widths.pop(), is_known=is_known and keeps_head)
    _spell_out_multi_hot(examples)
    _check_spelling(examples)
    labels, is_multi = _in_order(examples.places), any(isinstance(label, tuple) for label in examples.labels)
    width = model.width(has_positions=name == TAG)
    if keeps_head and width and (own := _own_classes(labels, model, width, is_whole=is_whole, is_multi=is_multi)):
        is_multi |= model.config.get("problem_type") == "multi_label_classification"
        return Task(name, width, *own, is_multi_label=is_multi)
    if (
        is_whole
        and (len({frozenset([x] if isinstance(x, str) else x) for x in examples.labels}) if is_multi else len(labels))
        < 2
    ):
        raise FileError(
            f"{examples.table.path} has only the label {list_names(labels)}, in every row. Give others too."
        )
    return Task(name, len(labels), labels, _index(labels), is_known=False, is_multi_label=is_multi)


def values_of(examples: Examples) -> dict[str, float]:
    return {label: examples.numbers.read(label, place, LABEL) for label, place in examples.places.items()}


def _inferred(examples: Examples, model: Subject, *, is_whole: bool) -> str:
    labels, width = examples.places, model.width(has_positions=False)
    stated = {"regression": REGRESS, "single_label_classification": CLASSIFY, "multi_label_classification": CLASSIFY}
    if not is_whole and (own := stated.get(model.config.get("problem_type", ""))):
        return own
    if examples.table.path.is_dir() or not labels or _share_of_numbers(examples) < _MOSTLY:
        return CLASSIFY
    values = set(values_of(examples).values())
    if not all(value.is_integer() for value in values):
        return REGRESS
    if values <= {0, 1} or (model.classes and labels.keys() <= set(model.classes)):
        return CLASSIFY
    if width == 1 and model.scores is Scores.LOGITS:
        return REGRESS
    is_counted = values == set(range(len(values))) and len(values) <= len(examples) / 2
    if is_counted or len(values) == 2 or isinstance(examples.labels[0], tuple) or (width and not is_whole):
        return CLASSIFY
    if len(values) > max(_MOST_RATINGS, len(examples) / 4):
        return REGRESS
    raise UsageError(
        f"the labels in {examples.table.path} are whole numbers from {min(values):g} to {max(values):g}, which may be "
        "classes or amounts. Give --task classify or --task regress."
    )


def _share_of_numbers(examples: Examples) -> float:
    numbers = {label for label in examples.places if readings(label)}
    names = [name for label in examples.labels for name in ([label] if isinstance(label, str) else label)]
    return sum(name in numbers for name in names) / len(names)


def _spell_out_multi_hot(examples: Examples) -> None:
    """Equally long lists of zeros and ones have a place for each class."""
    lengths = {len(label) if isinstance(label, tuple) else 0 for label in examples.labels}
    if len(lengths) == 1 and (length := lengths.pop()) > 1 and examples.places.keys() <= {"0", "1", "false", "true"}:
        marked = [tuple(str(i) for i, bit in enumerate(label) if bit in ("1", "true")) for label in examples.labels]
        examples.labels = [own[0] for own in marked] if all(len(own) == 1 for own in marked) else [*marked]
        examples.places = dict.fromkeys(map(str, range(length)), str(examples.table.path))


def _check_spelling(examples: Examples) -> None:
    """Single letters may well differ in their case alone."""
    seen: dict[str, str] = {}
    for label, place in examples.places.items():
        key = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
        if (first := seen.setdefault(key, label)) != label and len(key) > 1:
            raise FileError(
                f"{place}: the label '{label}' is spelled '{first}' in {examples.places[first]}. "
                "Spell them alike, or rename one if they are two classes."
            )
        if label in _MISSING_AMONG_NUMBERS and all(readings(other) for other in examples.places.keys() - {label}):
            raise FileError(
                f"{place}: the label '{label}' is no number, as the others are. Fill it in, or remove the row."
            )


def _in_order(labels: Mapping[str, object]) -> list[str]:
    return sorted(labels, key=int) if all(map(_INTEGER.fullmatch, labels)) else sorted(labels)


def _index(classes: Sequence[str]) -> dict[str, int]:
    numbered = {name: index for index, name in reversed(list(enumerate(classes)))}
    return {name.casefold(): index for name, index in numbered.items() if len(name) > 1} | numbered


def _own_classes(
    labels: list[str], model: Subject, width: int, *, is_whole: bool, is_multi: bool
) -> tuple[list[str], dict[str, int]] | None:
    """The labels name the model's classes, or number all of them."""
    if is_multi and (model.scores is Scores.PROBABILITIES or width == 1):
        return None
    numbers = list(map(str, range(max(width, 2))))
    is_numbered = bool(model.classes) and all(map(_INTEGER.fullmatch, model.classes or ()))  # Then 1 names a class.
    for names in [model.classes] if is_numbered else (model.classes, numbers, ["false", "true"] * (width <= 2)):
        index = _index(names or ())
        # The numbers 0 to 9 are among those of a thousand classes, and mean something else.
        is_partial = is_whole and all(map(_INTEGER.fullmatch, labels)) and len(labels) != len(names or ())
        if not is_partial and all(label in index or label.casefold() in index for label in labels):
            return model.classes or names or [], index
    return None
