"""Finding along which axes `fit` may cut the data of a step into batches, and shuffle it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.engine.activity import expand_everything
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.edit import copy_model, detach
from onnx_autodiff.graph.manifest import Examples, Role, Scaling
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.scopes import name_of, required_inputs, values_by_name
from onnx_autodiff.independence.analysis import ADAPTING, layouts_in
from onnx_autodiff.independence.batch import Entry, placements, says_batch, trying
from onnx_autodiff.independence.layout import Along, Mixed, Mixing
from onnx_autodiff.independence.losses import NotASum, OwnLosses, is_one_number
from onnx_autodiff.independence.places import placed
from onnx_autodiff.options.losses import LOSSES, MEAN_AND_SUM
from onnx_autodiff.options.transforms import Options
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.prepare.calls import inline_calls
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.rules.registry import rule_of
from onnx_autodiff.shapes.dims import exact_quotient
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.training.inference import forward_pass
from onnx_autodiff.training.kinds import CONTRASTIVE, FORMULAS, TAKING_LABELS, TAKING_LISTS
from onnx_autodiff.training.objective import add_loss
from onnx_autodiff.training.terms import Term

_Output = tuple[ir.Value, manifest.Term, str]  # What a term is computed from, its record, and its kind


def examples_of(prepared: ir.Model, terms: Sequence[Term], options: Options) -> Examples:
    """It consumes `prepared`, which has no loss yet and is not in training mode."""
    values = values_by_name(prepared.graph)
    if not all(term.name in values for term in terms):
        return Examples({}, (), [Scaling.UNKNOWN] * len(terms), "an output of the loss exists only in training mode")
    terms = [replace(term, output=values[term.name]) for term in terms]
    loss = add_loss(prepared, Interface(prepared), terms, options)
    outputs = [(term.output, record, term.kind) for term, record in zip(terms, loss.records)]
    unreduced = [y if kind in TAKING_LISTS else losses for (y, _, kind), losses in zip(outputs, loss.unreduced)]
    if unreduced != loss.unreduced:  # How those losses treat the examples is known, and beyond the analysis.
        prepared.graph.outputs[:] = list(dict.fromkeys([*(y for y, _, _ in outputs), *unreduced]))
        erase_dead_code(prepared)
    found = _analysed(prepared, outputs, unreduced, options["reduction"], ())
    for index, (_, term, kind) in enumerate(outputs):
        lists = dict.fromkeys(filter(None, (term.target, term.lengths)), 0) if kind in TAKING_LISTS else {}
        found = replace(found, axes=found.axes | lists, merged=[name for name in found.merged if name not in lists])
        if kind == CONTRASTIVE:
            scalings = [*found.scalings[:index], Scaling.UNKNOWN, *found.scalings[index + 1 :]]
            rows = [name for name in found.axes if name not in lists]
            found = replace(found, axes=lists | found.axes, merged=rows, scalings=scalings)
    return found


def examples_in_step(step: ir.Model, record: manifest.Transform) -> Examples:
    """For a step of format 1, which does not record them."""
    texts = [manifest.split_term(text) for text in record.options["loss"]]
    kept = values_by_name(step.graph)
    results = dict.fromkeys([*record.ports(Role.LOSS).values(), *(name for name, *_ in texts if name in kept)])
    model = prepared_copy(forward_pass(copy_model(step), results))
    values, loss = dict(zip(results, model.graph.outputs)), model.graph.outputs[0]
    outputs = [(values.get(name, loss), term, kind) for (name, kind, _), term in zip(texts, record.terms)]
    unreduced = [y if kind in LOSSES else loss for y, _, kind in outputs]
    found = _analysed(model, outputs, unreduced, record.options["reduction"], manifest.state_inputs(model).values())
    if all(name in kept for name, *_ in texts):
        return found
    # The loss reads the logits behind an inner value, so a few examples are tried.
    targets = dict.fromkeys((term.target for term in record.terms if term.target), 0)
    return replace(found, axes={**targets, **found.axes}, is_refuted=False)


def _analysed(
    model: ir.Model, outputs: list[_Output], unreduced: list[ir.Value], reduction: str, state: Collection[str]
) -> Examples:
    inline_calls(model, keeps=rule_of)
    apart = {*state, *manifest.state_inputs(model).values(), *(term.target for _, term, _ in outputs)}
    apart |= {term.lengths for _, term, _ in outputs}
    inputs = [value for value in required_inputs(model.graph) if value.name not in apart]
    for value in inputs:
        if value.shape is None and isinstance(value.type, ir.TensorType):
            return _along_first_axes(inputs, outputs, reduction, f"the rank of '{value.name}' is unknown")
    inputs = [value for value in inputs if facts_of(value).kind is Kind.TENSOR]
    entries = placements(inputs)
    expand_everything(model, but=ADAPTING)
    found: list[tuple[bool, Examples]] = []
    for entry in trying(model, entries):
        attempt = _Attempt(model, entry, outputs, unreduced, reduction)
        found.append((attempt.cause is None, attempt.result()))
        if attempt.cause is None and Scaling.UNKNOWN not in found[-1][1].scalings:
            return found[-1][1]
    # A loss that mixes the examples, as a contrastive one does, is meant for batches.
    return (
        max(found, key=lambda outcome: outcome[0])[1] if found else Examples({}, (), [Scaling.UNKNOWN] * len(outputs))
    )


class _Attempt:
    """`cause` is where the examples first mix, if they lie as `entry` says."""

    def __init__(
        self, model: ir.Model, entry: Entry, outputs: list[_Output], unreduced: list[ir.Value], reduction: str
    ) -> None:
        self._entry, self._outputs = entry, outputs
        self._is_lone = (entry.size, entry.axis) == (1, 0)  # Each run takes one example, whatever it does with it.
        self._size = size = entry.size
        self._layouts = layouts = layouts_in(model, size, entry.layouts, for_training=True)
        own = OwnLosses(entry, layouts, ())
        causes: list[Mixed] = []
        self._scalings = []
        with Builder(model, ir.Graph([], [], nodes=[])).active() as builder:
            for (y, _, kind), losses in zip(outputs, unreduced):
                scaling = Scaling(kind if kind in MEAN_AND_SUM else reduction)
                if kind not in FORMULAS:
                    scaling = self._scaling(losses, scaling, own)
                self._scalings.append(scaling)
                causes += filter(None, [self._mixing_of(y, own, has_target=kind in FORMULAS)])
        detach(builder.graph)
        self.cause = None if self._is_lone else next(itertools.chain(causes, placed(model, size, layouts)), None)

    def result(self) -> Examples:
        axes, merged = {name_of(value): layout.axis for value, layout in self._entry.layouts.items()}, []
        interleaved = []
        for y, term, kind in self._outputs:
            layout, shape = self._layouts.get(y), facts_of(y).shape
            if term.target is None or shape == ():
                continue
            axis = (
                layout.axis
                if isinstance(layout, Along)
                else shape.index(self._size)
                if shape and self._size in shape
                else 0
            )
            if shape and exact_quotient(shape[axis], self._size) not in (1, None):
                merged.append(term.target)
                interleaved += [term.target] * (isinstance(layout, Along) and layout.outer != 1)
            axes[term.target] = axis - (kind in TAKING_LABELS and term.class_axis % len(shape or (0, 0)) < axis)
        cause = self.cause
        # The author's word that this is a batch counts, unless the order of its examples matters.
        if cause is None or (says_batch(self._size) and cause.mixing is not Mixing.ORDERED):
            return Examples(axes, merged, self._scalings, interleaved=interleaved)
        doubt = f"at {cause.node.op_type} node '{origin_of(cause.node)}', {cause.reason}"
        return Examples(axes, merged, self._scalings, doubt, cause.mixing is not Mixing.UNKNOWN, interleaved)

    def _mixing_of(self, y: ir.Value, own: OwnLosses, *, has_target: bool) -> Mixed | None:
        layout, node = self._layouts.get(y), y.producer()
        if isinstance(layout, Mixed) and is_one_number(y) and not has_target:
            try:
                own.scaling(y)
            except NotASum as error:
                return error.cause
            return None
        if (
            has_target
            and node is not None
            and (layout is None or (isinstance(layout, Along) and self._is_buried(y, layout)))
        ):
            return Mixed(node, f"'{y.name}' has no axis that holds one example after another")
        return layout if isinstance(layout, Mixed) else None

    def _is_buried(self, y: ir.Value, layout: Along) -> bool:
        """Whether the examples are neither the first nor the last of the axes that were merged."""
        return layout.outer != 1 and (facts_of(y).shape or ())[layout.axis] != layout.outer * self._size

    def _scaling(self, losses: ir.Value, reduction: Scaling, own: OwnLosses) -> Scaling:
        layout = self._layouts.get(losses)
        if isinstance(layout, Mixed) and is_one_number(losses):
            with contextlib.suppress(NotASum):
                return own.scaling(losses)
        return Scaling.MEAN if layout is None else reduction if isinstance(layout, Along) else Scaling.UNKNOWN


def _along_first_axes(inputs: list[ir.Value], outputs: list[_Output], reduction: str, doubt: str) -> Examples:
    names = [
        *(name_of(value) for value in inputs if facts_of(value).rank != 0),
        *(term.target for _, term, _ in outputs),
    ]
    return Examples(
        dict.fromkeys(filter(None, names), 0),
        (),
        [Scaling(reduction) if kind in FORMULAS else Scaling.UNKNOWN for _, _, kind in outputs],
        doubt,
    )
