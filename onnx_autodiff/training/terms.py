"""Reading the `--loss` terms, and finding out what each one's output holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.edits.caches import NEXT_CACHE
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.graph.scopes import name_of, required_inputs
from onnx_autodiff.options.declare import changed, flag
from onnx_autodiff.options.losses import LOSSES, LossOptions
from onnx_autodiff.prepare.class_axis import class_axis_of
from onnx_autodiff.prepare.scores import scores_of
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.training import guests, loss_models, padding, traced
from onnx_autodiff.training.kinds import (
    ALONG_AN_AXIS,
    BY_EXAMPLE,
    CONTRASTIVE,
    CTC,
    FORMULAS,
    TAKING_LABELS,
    TAKING_LISTS,
    TAKING_LOGITS,
    TAKING_OPTION,
)
from onnx_autodiff.training.teachers import Teacher, read_teacher


@dataclass(frozen=True)
class Term:
    """`kind` is one of `LOSSES`, or the name of `loss_model`. `name` is the source's name for `output`."""

    output: ir.Value
    name: str
    kind: str
    weight: float
    found: manifest.Term
    loss_model: ir.Model | None = None
    teacher: Teacher | None = None

    def __str__(self) -> str:
        return f"{self.name}={self.kind}*{self.weight}"

    @property
    def target(self) -> tuple[ir.Value, int | str | None] | None:
        """Terms on one output share their target, unless its form differs. Labels lack the class axis."""
        form = self.found.class_axis if self.kind in TAKING_LABELS else self.kind if self.kind in TAKING_LISTS else None
        return (self.output, form) if self.kind in FORMULAS and self.teacher is None else None

    @property
    def lacks_lengths(self) -> bool:
        return self.kind == CTC and self.found.padding is None

    @property
    def notes(self) -> Iterator[str]:
        found = self.found
        if found.scores is Scores.SIGMOIDS:
            yield f"'{self.name}' ends in Sigmoid, so {self.kind} uses the logits behind it."
        elif found.scores not in (None, Scores.LOGITS):
            yield f"'{self.name}' holds {found.scores}, so {self.kind} does not take it for logits."
        if found.class_axis != -1:
            yield f"The classes of '{self.name}' lie along axis {found.class_axis}."
        if found.padding is not None:
            yield f"Where '{found.padding.mask}' is {int(found.padding.is_inverted)}, '{self.name}' does not count."
        if self.teacher and found.lesson:
            yield f"{self.kind} compares '{self.name}' with '{found.lesson.output}' of {self.teacher.name}."
        if self.kind == CONTRASTIVE:
            yield "Each example is a run of rows: an anchor, its positive and any negatives. Its target is its group."


def parse_terms(options: LossOptions, model: ir.Model, catalogue: Catalogue, outputs: Sequence[ir.Value]) -> list[Term]:
    """`outputs` are those that a term may mean if it names none."""
    outputs = [value for value in outputs if not NEXT_CACHE.match(name_of(value))] or outputs
    given = [options["loss"]] if callable(options["loss"]) else options["loss"]
    terms = [_parse(text, options, model, catalogue, outputs) for text in given]
    if options["teacher"] is not None:
        terms = _taught(terms, options["teacher"], model)
    for option in changed(LossOptions, options):
        if (kinds := TAKING_OPTION.get(option.name)) and not any(term.kind in kinds for term in terms):
            listed = " and ".join(filter(None, (", ".join(kinds[:-1]), kinds[-1])))
            raise UsageError(f"{flag(option.name)} applies only to {listed}. Leave it out.")
    if (mask := options["padding_mask"]) not in (None, padding.NONE) and not any(
        t.found.padding or t.loss_model for t in terms
    ):
        raise UsageError(f"--padding-mask: no output of the loss has the positions of '{mask}'. Leave it out.")
    return terms


def recorded_terms(transform: manifest.Transform, derived: ir.Model, model: ir.Model) -> list[Term]:
    """The terms of `derived`, on the values of its prepared source `model`."""
    catalogue, terms = Catalogue(model), []
    for text, found in zip(transform.options.get("loss", ()), transform.terms):
        name, kind, weight = manifest.split_term(text)
        output, *_ = catalogue.select(name, "--loss")
        if kind in TAKING_LOGITS and found.scores is None:
            found = replace(found, scores=scores_of(output, model) or Scores.LOGITS)
        loss = None if kind in LOSSES else guests.recorded(found.loss_model, kind, derived)
        teacher = Teacher("teacher", guests.recorded(found.lesson.graph, "teacher", derived)) if found.lesson else None
        terms.append(Term(output, name, kind, weight, found, loss, teacher))
    return terms


def _taught(terms: list[Term], given: object, model: ir.Model) -> list[Term]:
    """Labels still come from the data, unless nothing else could take the teacher. Then they become its soft ones."""

    def takes_floats(term: Term) -> bool:
        return term.kind in FORMULAS and term.kind not in (*TAKING_LABELS, *TAKING_LISTS)

    if not any(map(takes_floats, terms)):
        terms = [replace(term, kind="kl") if term.kind in ("cross-entropy", "causal-lm") else term for term in terms]
    if not (pupils := [index for index, term in enumerate(terms) if takes_floats(term)]):
        raise UsageError("--teacher needs a loss that compares two outputs. Add one, such as --loss kl or --loss mse.")
    teacher, lessons = read_teacher(given, [terms[index].output for index in pupils], model)
    for index, lesson in zip(pupils, lessons):
        if lesson.scores is None and terms[index].kind in TAKING_LOGITS:
            raise UsageError(f"--teacher: '{lesson.output}' may hold probabilities or logits. Use --loss mse.")
        terms[index] = replace(terms[index], found=replace(terms[index].found, lesson=lesson), teacher=teacher)
    return terms


def _traced(function: traced.Function, name: str, weight: float, options: LossOptions, model: ir.Model) -> Term:
    y, loss, found = traced.trace(function, name, model, options["padding_mask"])
    return Term(y, name_of(y), re.sub(r"[=*]", "_", name), weight, found, loss)


def _parse(
    text: str | traced.Function,
    options: LossOptions,
    model: ir.Model,
    catalogue: Catalogue,
    outputs: Sequence[ir.Value],
) -> Term:
    if not isinstance(text, str):
        return _traced(text, f"{getattr(text, '__name__', 'function')}()", 1.0, options, model)
    spec, weight = match.groups() if (match := re.fullmatch(r"(.*)\*([^*]*)", text)) else (text, "1")
    name, _, kind = ("", "", spec) if _is_model(spec) else spec.rpartition("=")
    if kind not in LOSSES and not _is_model(kind) and not traced.IN_A_FILE.fullmatch(kind):
        raise UsageError(f"--loss '{text}': '{kind}' is no file, and none of {', '.join(LOSSES)}.")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", weight) or not math.isfinite(float(weight)):
        raise UsageError(f"--loss '{text}': the weight must be a number, as in {spec}*0.5.")
    if place := traced.IN_A_FILE.fullmatch(kind):
        if name:
            raise UsageError(f"--loss '{text}': a function's parameters name what it reads. Give only {kind}.")
        return _traced(traced.function_in(place[1], place[2], model), Path(kind).name, float(weight), options, model)
    outputs = catalogue.select(name, "--loss", catalogue.outputs) if name else outputs
    if len(outputs) != 1:
        choices = list_names(map(name_of, outputs)) or "an inner value"
        raise UsageError(
            f"--loss '{text}' must say which output it is for, as in OUTPUT={kind}. Choose from {choices}."
        )
    (y,) = outputs
    if not facts_of(y).is_float or facts_of(y).kind is not Kind.TENSOR:
        raise UsageError(f"--loss '{text}': '{y.name}' is not a float tensor. Name one that is, such as the logits.")
    if kind not in LOSSES:
        loss, found = loss_models.read(Path(kind), y, model, options["padding_mask"])
        label = re.sub(r"[=*]", "_", Path(kind).name)
        return Term(y, name_of(y), f"{label}.onnx" if label in LOSSES else label, float(weight), found, loss)
    kind = f"binary-{kind}" if f"binary-{kind}" in LOSSES and _is_binary(y, options["class_axis"], model) else kind
    return Term(y, name_of(y), kind, float(weight), _found(y, kind, options, model))


def _found(y: ir.Value, kind: str, options: LossOptions, model: ir.Model) -> manifest.Term:
    weights = options["class_weights"] if kind in TAKING_OPTION["class_weights"] else None
    axis = _class_axis(y, kind, options["class_axis"], model) if kind in ALONG_AN_AXIS or weights else None
    classes = shape[axis] if (shape := facts_of(y).shape) and axis is not None else None
    if weights and isinstance(classes, int) and len(weights) != classes:
        raise UsageError(
            f"--class-weights has {len(weights)} numbers, and '{y.name}' has {classes} classes. Give one each."
        )
    if kind == CTC and isinstance(classes, int) and options["blank"] >= classes:
        raise UsageError(f"--blank {options['blank']} is none of the {classes} classes of '{y.name}'. Count from 0.")
    scores = _scores(y, kind, options["scores"], model) if kind in TAKING_LOGITS else None
    pooled = axis if kind in ALONG_AN_AXIS else None
    padded = padding.find_padding(y, pooled, options["padding_mask"], model, has_positions=kind == "causal-lm")
    examples = _examples_axis(y, kind, pooled, padded, model) if kind in BY_EXAMPLE else 0
    found = manifest.Term(-1 if axis is None else axis, scores=scores, padding=padded, examples_axis=examples)
    return replace(found, classes=classes) if isinstance(classes, int) else found


def _is_binary(y: ir.Value, given: int | None, model: ir.Model) -> bool:
    shape = facts_of(y).shape or ()
    axis = class_axis_of(y, model).chosen(len(shape)) if given is None else given
    is_lone = axis is not None and -len(shape) <= axis < len(shape) and shape[axis] == 1
    return is_lone or scores_of(y, model) is Scores.SIGMOIDS


def _examples_axis(
    y: ir.Value, kind: str, classes: int | None, padded: manifest.Padding | None, model: ir.Model
) -> int:
    """The first, unless another has the size of the inputs' first."""
    rank, shape, subject = padding.rank_of_output(y), facts_of(y).shape or (), f"--loss {kind}: '{y.name}'"
    if rank is None or (kind == CTC and rank != 3) or (kind == CONTRASTIVE and rank < 2):
        axes = {CTC: "examples, frames and classes", CONTRASTIVE: "rows and features"}.get(kind, "examples")
        raise UsageError(f"{subject} is not known to have axes of {axes}. Name a value that has, as in OUTPUT={kind}.")
    sizes = [first[0] for value in required_inputs(model.graph) if (first := facts_of(value).shape)]
    fitting = [axis for axis, size in enumerate(shape) if size in sizes[:1] and classes not in (axis, axis - rank)]
    axis = padded.axes[0] if padded else next(iter(fitting), 0)
    if (padded and len(set(padded.axes)) == 1) or (kind == CONTRASTIVE and axis):
        raise UsageError(f"{subject} does not hold one example after another. Name a value that does.")
    return axis


def _is_model(kind: str) -> bool:
    return kind not in LOSSES and Path(kind).is_file()


def _scores(y: ir.Value, kind: str, given: str | None, model: ir.Model) -> Scores:
    if (scores := Scores(given) if given else scores_of(y, model)) is None:
        raise UsageError(
            f"--loss {kind}: '{y.name}' is made from probabilities, and the file does not show whether it holds "
            "probabilities or logits. Give --scores probabilities, or --scores logits."
        )
    return scores


def _class_axis(y: ir.Value, kind: str, given: int | None, model: ir.Model) -> int:
    shape, found, subject = facts_of(y).shape, class_axis_of(y, model), f"--loss {kind}: '{y.name}'"
    rank = padding.rank_of_output(y)
    axis = given if given is not None else -1 if kind == "causal-lm" else found.chosen(rank)
    if axis is None:
        raise UsageError(
            f"{subject} may be an image, and the file does not show which axis holds its classes. "
            "Give --class-axis 1 for the channels, or --class-axis -1 for the last axis."
        )
    if shape is None or rank is None:
        return axis
    if not -rank <= axis < rank:
        raise UsageError(f"{subject} has {rank} axes, so --class-axis {axis} is out of range.")
    if kind == "causal-lm" and (rank < 2 or axis % rank != rank - 1):
        raise UsageError(f"{subject} must be shaped [..., positions, vocabulary]. Use cross-entropy otherwise.")
    if shape[axis] == 1 and kind in ALONG_AN_AXIS:
        raise UsageError(f"{subject} has size 1 along axis {axis}. Give --class-axis, or use bce for a single logit.")
    if kind in TAKING_LOGITS and found.is_normalized and found.axis is not None and (found.axis - axis) % rank:
        raise UsageError(f"{subject} is a Softmax along axis {found.axis}. Give --class-axis {found.axis}.")
    return axis
