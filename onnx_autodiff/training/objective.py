"""Adding the weighted sum of the `--loss` terms to a model, with an input for each target."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.emit.arrays import add_up, widened
from onnx_autodiff.emit.barrier import landmark
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.control import inline_call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.manifest import Role, Scores
from onnx_autodiff.graph.scopes import made_by
from onnx_autodiff.graph.traits import MOVING
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.options.losses import MEAN_AND_SUM
from onnx_autodiff.options.transforms import Options
from onnx_autodiff.rules.registry import has_own_rule
from onnx_autodiff.shapes.facts import Facts
from onnx_autodiff.training import loss_models
from onnx_autodiff.training.kinds import BY_EXAMPLE, FORMULAS, TAKING_LABELS, TAKING_LISTS
from onnx_autodiff.training.losses import Prediction, following, reduced
from onnx_autodiff.training.padding import real_positions
from onnx_autodiff.training.target_inputs import add_lengths, add_target, target_from
from onnx_autodiff.training.terms import Term

LOSS = "loss"
_HANDING_ON = MOVING | {"Concat", "Sub", "Div", "Exp"}


@dataclass(frozen=True)
class Loss:
    """For each term: its record, its losses before they are reduced, its weighted value, and its teacher's output."""

    total: ir.Value
    records: list[manifest.Term]
    unreduced: list[ir.Value]
    values: list[ir.Value]
    lessons: list[ir.Value | None]
    nodes: list[ir.Node]  # Those that were added


def add_loss(model: ir.Model, interface: Interface, terms: Sequence[Term], options: Options, name: str = LOSS) -> Loss:
    """The output gets this `name`, even if one of the source's had it."""
    for term in terms:
        if term.found.scores in (Scores.PROBABILITIES, Scores.SIGMOIDS):
            _bring_logits_into_view(term.output, model)
    before = set(model.graph)
    needed = list(dict.fromkeys(term.target for term in terms if term.target))
    with Builder(model, model.graph).working_for("loss", "loss"):
        taught = next((term.teacher.outputs(term.name, model, interface) for term in terms if term.teacher), {})
        lessons = [taught[term.found.lesson.output] if term.found.lesson else None for term in terms]
        targets = {key: add_target(interface, *key, is_only=len(needed) == 1) for key in needed}
        records, unreduced, values = [], [], []
        for term, lesson in zip(terms, lessons):
            fed, target = targets[term.target] if term.target else (None, None)
            target = target if lesson is None else target_from(lesson, term, options)
            lengths, real = add_lengths(interface, term) if term.lacks_lengths else (None, None)
            losses, counts, shares = _losses(term, target, real, options, model, interface)
            reduction = term.kind if term.kind in MEAN_AND_SUM else options["reduction"]
            value = reduced(losses, reduction, counts, shares) * term.weight
            values.append(landmark(value, "loss_term") if options["optimizer"] and len(terms) > 1 else value)
            records.append(replace(term.found, target=fed, lengths=lengths))
            unreduced.append(losses.value)
        widest = max((value.dtype for value in values), key=lambda dtype: dtype.itemsize)
        total = add_up(value.cast(widest) for value in values)
        interface.rename_output(name)
        output = interface.add_output(name, total, Role.LOSS, LOSS, facts=Facts(widest, ()))
    results, nodes = [value.value for value in values], [node for node in model.graph if node not in before]
    return Loss(output, records, unreduced, results, [None if x is None else x.value for x in lessons], nodes)


def _losses(
    term: Term, target: Tensor | None, counts: Tensor | None, options: Options, model: ir.Model, interface: Interface
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The losses, which of them count, and their shares in a mean."""
    y, found, padding = Tensor(term.output), term.found, term.found.padding
    if term.loss_model is not None:
        y = loss_models.apply(term.loss_model, y, found.shared, model, interface)
    counts = counts if padding is None else real_positions(y, padding, model, padding.axes[1:])
    classes = real_positions(y, padding, model, [found.class_axis]) if padding and padding.masks_classes else None
    if target is None:
        return y, counts, None
    if term.kind in TAKING_LABELS:
        target = op.Unsqueeze(target, [found.class_axis])
        if term.kind == "causal-lm":
            # With padding on the left, the first token would be predicted from a padded position.
            target = target if counts is None else op.Where(counts, target, options["ignore_index"])
            target = following(target, options["ignore_index"])
        is_labelled = target != options["ignore_index"]
        counts = is_labelled if counts is None else is_labelled & counts
    elif term.kind not in TAKING_LISTS:
        target = widened(target) if classes is None else op.Where(classes, widened(target), 0)
    target = target if counts is None or term.kind in TAKING_LISTS else op.Where(counts, target, 0)
    prediction = Prediction(y, found.scores, found.class_axis, classes, counts, found.examples_axis)
    losses = FORMULAS[term.kind](prediction, target, options)
    if term.kind in BY_EXAMPLE:
        return losses, None, None
    weights = prediction.class_weights(options) if term.kind in TAKING_LABELS else None
    return losses, counts, None if weights is None else op.Gather(weights, target)


def _bring_logits_into_view(y: ir.Value, model: ir.Model) -> None:
    """Inline the functions that its probabilities come out of."""

    def sources(value: ir.Value) -> Iterable[ir.Value]:
        return filter(None, node.inputs) if (node := made_by(value, *_HANDING_ON)) else ()

    def calls() -> list[ir.Node]:
        makers = {value.producer() for value in closure([y], sources)}
        return [
            node
            for node in model.graph
            if node in makers and node.op_identifier() in model.functions and not has_own_rule(node)
        ]

    while model.functions and (hiding := calls()):
        rewrite(model, hiding, "loss", inline_call)
