"""Adding the weighted sum of the `--loss` terms to a model, with an input for each target."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_autodiff.emit.arrays import rank_of, shape_of, vector
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.control import inline
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.diagnosis import some
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.load import load
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.names import ORIGIN
from onnx_autodiff.graph.scopes import name_of, roots, walk
from onnx_autodiff.prepare.pipeline import prepare
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.shapes.facts import Facts, Kind, facts_of, unknown_shape
from onnx_autodiff.shapes.infer import infer_graph
from onnx_autodiff.training.caches import NEXT_CACHE
from onnx_autodiff.training.losses import ALONG_AN_AXIS, FORMULAS, TAKING_LABELS, TAKING_LOGITS, reduced
from onnx_autodiff.training.options import LOSSES, REDUCTIONS, TrainingOptions
from onnx_autodiff.training.probabilities import activation_behind, uncover_activation


@dataclass(frozen=True)
class Term:
    """`kind` is one of `LOSSES`, or the path of a loss model."""

    output: ir.Value
    kind: str
    weight: float

    def __str__(self) -> str:
        return f"{self.output.name}={self.kind}*{self.weight}"

    @property
    def target(self) -> tuple[ir.Value, bool] | None:
        """Terms on one output share their target, unless only one of them takes labels."""
        return (self.output, self.kind in TAKING_LABELS) if self.kind in FORMULAS else None


def parse_terms(options: TrainingOptions, catalogue: Catalogue, outputs: Sequence[ir.Value]) -> list[Term]:
    """`outputs` are those that a term may mean if it names none."""
    outputs = [value for value in outputs if not NEXT_CACHE.match(name_of(value))] or outputs
    terms = [_parse(text, catalogue, outputs) for text in options.loss]
    if options.label_smoothing and not any(term.kind in TAKING_LABELS for term in terms):
        raise UsageError("--label-smoothing applies only to cross-entropy and causal-lm. Leave it out.")
    return terms


def add_loss(model: ir.Model, interface: Interface, terms: Sequence[Term], options: TrainingOptions) -> ir.Value:
    for term in terms:
        if term.kind in TAKING_LOGITS:
            uncover_activation(Tensor(term.output), model)
        if term.kind in ALONG_AN_AXIS:
            _check_class_axis(term, options.class_axis)
    needed = list(dict.fromkeys(term.target for term in terms if term.target))
    with Builder(model, model.graph).active() as builder:
        builder.work_for("loss", "loss")
        targets = {key: _add_target(interface, *key, options.class_axis, is_only=len(needed) == 1) for key in needed}

        def value_of(term: Term) -> Tensor:
            y = Tensor(term.output)
            if term.target is not None:
                return FORMULAS[term.kind](y, targets[term.target], options)
            if term.kind in REDUCTIONS:
                return reduced(y, term.kind)
            return reduced(_apply_loss_model(Path(term.kind), y, model, interface), options.reduction)

        values = [value_of(term) * term.weight for term in terms]
        widest = max((value.dtype for value in values), key=lambda dtype: dtype.itemsize)
        total = functools.reduce(operator.add, (value.cast(widest) for value in values))
        return interface.add_output("loss", total, Role.LOSS, facts=Facts(widest, ()))


def notes_on(terms: Sequence[Term]) -> list[str]:
    return [
        f"'{term.output.name}' ends in {activation.op_type}, so {term.kind} uses the logits behind it."
        for term in terms
        if term.kind in TAKING_LOGITS and (activation := activation_behind(Tensor(term.output))) is not None
    ]


def _parse(text: str, catalogue: Catalogue, outputs: Sequence[ir.Value]) -> Term:
    spec, weight = match.groups() if (match := re.fullmatch(r"(.*)\*([^*]*)", text)) else (text, "1")
    name, _, kind = ("", "", spec) if _is_model(spec) else spec.rpartition("=")
    if kind not in LOSSES and not _is_model(kind):
        raise UsageError(f"--loss '{text}': '{kind}' is no file, and none of {', '.join(LOSSES)}.")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", weight) or not math.isfinite(float(weight)):
        raise UsageError(f"--loss '{text}': the weight must be a number, as in {spec}*0.5.")
    outputs = catalogue.select(name, "--loss", catalogue.outputs) if name else outputs
    if len(outputs) != 1:
        choices = some(map(name_of, outputs)) or "an inner value"
        raise UsageError(
            f"--loss '{text}' must say which output it is for, as in OUTPUT={kind}. Choose from {choices}."
        )
    (output,) = outputs
    if not facts_of(output).is_float or facts_of(output).kind is not Kind.TENSOR:
        raise UsageError(
            f"--loss '{text}': '{output.name}' is not a float tensor. Name one that is, such as the logits."
        )
    return Term(output, kind, float(weight))


def _is_model(kind: str) -> bool:
    return kind not in LOSSES and Path(kind).is_file()


def _check_class_axis(term: Term, axis: int) -> None:
    y, subject = Tensor(term.output), f"--loss {term.kind}: '{term.output.name}'"
    if y.shape is None:
        return
    rank = len(y.shape)
    if not -rank <= axis < rank:
        raise UsageError(f"{subject} has {rank} axes, so --class-axis {axis} is out of range.")
    if term.kind == "causal-lm" and (rank < 2 or axis % rank != rank - 1):
        raise UsageError(f"{subject} must be shaped [..., positions, vocabulary]. Use cross-entropy otherwise.")
    if y.shape[axis] == 1:
        raise UsageError(f"{subject} has size 1 along axis {axis}. Give --class-axis, or use bce for a single logit.")
    activation = activation_behind(y)
    if term.kind in TAKING_LOGITS and activation is not None and activation.op_type == "Softmax":
        its_axis = activation.attributes.get_int("axis", -1) % rank
        if its_axis != axis % rank and y.shape == facts_of(activation.outputs[0]).shape:
            raise UsageError(f"{subject} is a Softmax along axis {its_axis}. Give --class-axis {its_axis}.")


def _add_target(interface: Interface, output: ir.Value, is_labels: bool, axis: int, *, is_only: bool) -> Tensor:
    y, name, hint = Tensor(output), "target" if is_only else f"{output.name}_target", output.shape
    facts, sizes = y.facts.without_content(), shape_of(y)
    if is_labels:
        position = vector(axis % y.rank) if y.rank else vector(axis) % rank_of(y)
        sizes = vector(sizes[:position], sizes[position + 1 :])
        facts = facts.shaped(
            y.shape and [d for i, d in enumerate(y.shape) if i != axis % len(y.shape)], ir.DataType.INT64
        )
        hint = ir.Shape([None] * (hint.rank() - 1)) if hint else None
    return interface.add_sized_input(name, facts, sizes, Role.TARGET, name_of(output), hint)


def _apply_loss_model(path: Path, y: Tensor, model: ir.Model, interface: Interface) -> Tensor:
    loss = prepare(InlinePass()(load(path)).model)
    inputs = [value for value in loss.graph.inputs if not value.is_initializer()]
    if (
        not inputs
        or not loss.graph.outputs
        or not all(facts_of(v).is_float for v in (inputs[0], loss.graph.outputs[0]))
    ):
        raise UsageError(f"the first input and the first output of the loss model {path} must be floats.")
    expected = facts_of(inputs[0])
    if y.shape is not None and expected.shape is not None:
        sizes = [(a, b) for a, b in zip(y.shape, expected.shape) if isinstance(a, int) and isinstance(b, int)]
        if y.rank != expected.rank or any(a != b for a, b in sizes):
            raise UsageError(
                f"'{y.value.name}' does not fit {inputs[0].shape}, the first input of {path}. Change that."
            )
    for root in roots(model):  # From the working opset on, a later one only adds.
        root.opset_imports.update({d: max(v, root.opset_imports.get(d, v)) for d, v in loss.opset_imports.items()})
    model.ir_version = max(model.ir_version, loss.ir_version)
    arguments = [y.cast(expected.dtype)]
    for value in inputs[1:]:
        # The two models may use one name for different sizes.
        facts = facts_of(value)
        shape = facts.shape and tuple(
            d if isinstance(d, int) else new for d, new in zip(facts.shape, unknown_shape(facts.rank) or ())
        )
        arguments.append(
            interface.add_input(name_of(value), replace(facts, shape=shape), Role.TARGET, name_of(y.value))
        )
    loss.graph.inputs[:] = inputs
    infer_graph(loss.graph, [argument.facts for argument in arguments], loss)
    for node in walk(loss.graph):
        node.metadata_props[ORIGIN] = "loss"  # So that its constants are not taken for weights.
    return inline(loss.graph, arguments)[0]
