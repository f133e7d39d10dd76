"""The record, in a derived model's metadata, of what was done to it and what each new input and output means."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import onnx_ir as ir

from onnx_autodiff.errors import FileError
from onnx_autodiff.graph.migrations import migrated

KEY = "onnx_autodiff"
FORMAT = 2


class Role(StrEnum):
    SEED = "seed"
    WEIGHT = "weight"
    GRADIENT = "gradient"
    EXPOSED = "exposed"
    RENAMED = "renamed"
    TARGET = "target"
    LOSS = "loss"
    LEARNING_RATE = "learning rate"
    STATISTIC = "statistic"
    OPTIMIZER = "optimizer state"
    OBSERVED = "observed statistic"
    CONSTANT = "constant"
    NEXT = "next state"
    STEP_APPLIED = "step applied"
    LOSS_ONLY = "loss only"
    TANGENT_SEED = "tangent seed"
    TANGENT = "tangent"
    HVP = "hvp"
    JACOBIAN = "jacobian"
    HESSIAN = "hessian"
    LAPLACIAN = "laplacian"
    SAVED = "saved"
    CLASS_INDEX = "class index"
    BASELINE = "baseline"
    ATTRIBUTION = "attribution"
    GAP = "attribution gap"


STATE_ROLES = (Role.WEIGHT, Role.STATISTIC, Role.OPTIMIZER, Role.CONSTANT)


@dataclass(frozen=True)
class Port:
    """An input or output that a transform added, and what it belongs to: a value of the source, or an input."""

    name: str
    role: Role
    value: str
    by: tuple[str, ...] = ()  # What a Jacobian or a Hessian differentiates `value` by


class Scores(StrEnum):
    """What an output holds."""

    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"
    SIGMOIDS = "sigmoids"  # A probability for each element, whatever the others hold


@dataclass(frozen=True)
class Padding:
    """`mask` is an input `[examples, positions]`.

    Attributes:
        axes: Where an output has the examples, then each axis that has the positions. A merged one stands for both.
        is_time_first: Whether a merged axis runs through the examples for each position, and not the reverse.
        masks_classes: Whether the classes are positions too, as where a model points at a token.
    """

    mask: str
    is_inverted: bool
    axes: Sequence[int]
    is_time_first: bool = False
    masks_classes: bool = False


@dataclass(frozen=True)
class Lesson:
    """The `output` of a teacher, and what it holds. `graph` is the teacher, recorded as a loss model is."""

    graph: str
    output: str
    scores: Scores | None


@dataclass(frozen=True)
class Term:
    """What was found out about one term of the loss, so that nothing has to find it out again.

    Attributes:
        target: The input that it compares with, unless it takes none or is a loss model.
        scores: For a loss that takes logits.
        loss_model: Its graph in base 64. The larger tensors are left out, since the derived model stores them.
        shared: The inputs of the loss model that take the source's values of the same names.
        examples_axis: For a loss that takes each example as a whole.
        lengths: The input that counts each example's frames, for ctc on a model without a mask.
        lesson: What takes the place of the target.
        classes: Their number, where the graph shows it.
    """

    class_axis: int = -1
    target: str | None = None
    scores: Scores | None = None
    padding: Padding | None = None
    loss_model: str | None = None
    shared: Sequence[str] = ()
    examples_axis: int = 0
    lengths: str | None = None
    lesson: Lesson | None = None
    classes: int | None = None


class Scaling(StrEnum):
    """How a term's value for a batch follows from its values for the parts of that batch."""

    MEAN = "mean"  # So does a penalty on the weights alone, which is the same for each part.
    SUM = "sum"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Examples:
    """Where the data of a step holds its examples.

    Attributes:
        axes: For each input that has them, their axis. The size of the first one is their number.
        merged: The targets that have several entries for each example along that axis.
        scalings: For each term of the loss.
        doubt: Why cutting the data there may change what the model computes.
        is_refuted: Whether the examples are known to mix, and not only beyond the analysis.
        interleaved: Those merged targets whose axis runs through all examples again and again, as with time first.
    """

    axes: dict[str, int]
    merged: Sequence[str]
    scalings: Sequence[Scaling]
    doubt: str | None = None
    is_refuted: bool = False
    interleaved: Sequence[str] = ()


@dataclass(frozen=True)
class Step:
    """What else there is to know of a step model.

    Attributes:
        source: The fingerprint of the source's weights.
        hyperparameters: The optimizer's, with its defaults filled in. `learning_rate` is only the default.
        fills: The starting value of each tensor of the optimizer's state that does not start at zero.
        gradients: For each weight's input, the inner value that holds its gradient.
        statistics: For each running statistic's input, the inner value that holds its next value.
        losses: The inner value that holds each term of the loss, if there are several.
        structure: A hash of the source's operators.
        has_noise: Whether the source's random operators, other than Dropout, draw by the state.
        word: The integer type in which masks and noise are hashed.
    """

    source: str
    hyperparameters: dict[str, Any]
    fills: dict[str, float]
    gradients: dict[str, str]
    statistics: dict[str, str]
    losses: Sequence[str] = ()
    structure: str = ""
    examples: Examples | None = None
    has_noise: bool = False
    word: str = "UINT32"


@dataclass(frozen=True)
class Transform:
    """One applied transform. In its options, selectors are resolved to the names that they matched."""

    name: str
    options: dict[str, Any]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    step: Step | None = None
    terms: Sequence[Term] = ()  # One for each entry of the option `loss`
    edits: Sequence[dict[str, Any]] | None = ()  # Of the source. Format 1 has only the options that chose them.

    def ports(self, role: Role) -> dict[str, str]:
        """The name of each port with this role, by the name of the source's value."""
        return {port.value: port.name for port in (*self.inputs, *self.outputs) if port.role == role}


def read(model: ir.Model) -> list[Transform]:
    """The transforms applied to `model`, oldest first."""
    if KEY not in model.metadata_props:
        return []
    try:
        record = json.loads(model.metadata_props[KEY])
        if record["format"] > FORMAT:
            raise FileError(f"the model's metadata is in format {record['format']}. Upgrade onnx-autodiff to read it.")
        return [_transform(migrated(entry, record["format"])) for entry in record["transforms"]]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FileError(f"the model's '{KEY}' metadata is damaged ({error!r}). Derive the model again.") from error


def last(model: ir.Model) -> Transform | None:
    return next(reversed(read(model)), None)


def append(model: ir.Model, transform: Transform) -> None:
    _write(model, [*read(model), transform])


def replace_last(model: ir.Model, transform: Transform) -> None:
    _write(model, [*read(model)[:-1], transform])


def state_inputs(model: ir.Model) -> dict[str, str]:
    """The input for each tensor of the state, by the name that the source or the optimizer has for it."""
    return {port.value: port.name for transform in read(model) for port in transform.inputs if port.role in STATE_ROLES}


def step_of(model: ir.Model) -> Step | None:
    return next((transform.step for transform in reversed(read(model)) if transform.step is not None), None)


def _write(model: ir.Model, transforms: list[Transform]) -> None:
    def fields_of(entry: object) -> dict[str, Any]:
        return {name: content for name, content in vars(entry).items() if name != "by" or content}

    model.metadata_props[KEY] = json.dumps({"format": FORMAT, "transforms": transforms}, default=fields_of)


def _transform(entry: dict[str, Any]) -> Transform:
    ports, terms = (_ports(entry["inputs"]), _ports(entry["outputs"])), list(map(_term, entry["terms"]))
    if len(terms) != len(entry["options"].get("loss", ())):
        raise ValueError("the terms do not fit the option 'loss'")
    step, edits = entry.get("step"), entry["edits"]
    return Transform(
        entry["name"], entry["options"], *ports, step and _step(step), terms, edits and [*map(dict, edits)]
    )


def _term(entry: dict[str, Any]) -> Term:
    scores, padding = entry.get("scores"), entry.get("padding")
    if lesson := entry.get("lesson"):
        lesson = Lesson(lesson["graph"], lesson["output"], lesson["scores"] and Scores(lesson["scores"]))
    return replace(
        Term(**entry), scores=scores and Scores(scores), padding=padding and Padding(**padding), lesson=lesson
    )


def _step(entry: dict[str, Any]) -> Step:
    if examples := entry.get("examples"):
        examples = replace(Examples(**examples), scalings=list(map(Scaling, examples["scalings"])))
    return replace(Step(**entry), examples=examples)


def _ports(entries: list[dict[str, Any]]) -> tuple[Port, ...]:
    return tuple(
        Port(entry["name"], Role(entry["role"]), entry["value"], tuple(entry.get("by", ()))) for entry in entries
    )


def split_term(text: str) -> tuple[str, str, float]:
    """The output, the kind and the weight in an entry of the option `loss`."""
    spec, _, weight = text.rpartition("*")
    output, _, kind = spec.rpartition("=")
    return output, kind, float(weight)
