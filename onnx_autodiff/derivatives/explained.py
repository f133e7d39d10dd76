"""Finding what `explain` works on: the logits, the embeddings of token ids, and the last feature map."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.names import TOKEN_MASK
from onnx_autodiff.graph.scopes import (
    behind,
    input_of,
    made_by,
    name_of,
    operator_name,
    required_inputs,
    upstream,
)
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import COPYING, DEQUANTIZERS, ELEMENTWISE, VIEWS
from onnx_autodiff.options.transforms import GRADCAM
from onnx_autodiff.prepare.calls import inline_calls
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.program import Program
from onnx_autodiff.shapes.facts import facts_of

_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")
_KEEPING_MAPS = ELEMENTWISE | COPYING | DEQUANTIZERS | {"QuantizeLinear", "Concat", "Dropout", "Resize", "LRN"}


@dataclass(frozen=True)
class Explained:
    """`places` has, for each value that gets an attribution, the one at which the gradient is taken."""

    scores: ir.Value
    places: dict[ir.Value, ir.Value]
    notes: list[str]


def aim(program: Program) -> Explained:
    """It also sets the options `wrt` and `of`, for the stages that follow."""
    model, options = program.model, program.options
    inline_calls(model, keeps=lambda node: operator_name(node) in program.rules)
    catalogue = Catalogue(model)
    scores = _scores(catalogue, list(options["of"]))
    earlier = upstream([scores])
    data = [value for value in required_inputs(model.graph) if value in earlier]
    embeddings = {ids: found for ids in data if not facts_of(ids).is_float and (found := _embedding(ids, model))}
    words = sorted(embeddings, key=lambda ids: embeddings[ids][0])[-1:]  # The others number segments or positions.
    chosen = catalogue.select_all("--wrt", options["wrt"], data) or [
        x for x in data if facts_of(x).is_float or x in words
    ]
    chosen = chosen if options["wrt"] else [x for x in chosen if not TOKEN_MASK.fullmatch(name_of(x))]
    if odd := [
        x
        for x in chosen
        if not (x in embeddings or facts_of(x).is_float) or not facts_of(x).rank or x in catalogue.stored
    ]:
        raise UsageError(
            f"--wrt '{odd[0].name}' is no batch of floats or of token ids. Name another, or give its shape."
        )
    if not chosen:
        raise UsageError("the model has no input of floats or of token ids. Name an inner value with --wrt.")
    places = {x: embeddings[x][1] if x in embeddings else x for x in chosen}
    notes = [f"It explains '{scores.name}'."]
    notes += [
        f"It attributes '{x.name}' through the embeddings '{at.name}'." for x, at in places.items() if at is not x
    ]
    if options["method"] == GRADCAM:
        layer = _feature_map(
            chosen[0], catalogue, options["layer"], [n for n in model.graph if n.outputs[0] in earlier]
        )
        places, notes = {chosen[0]: layer}, [notes[0], f"The feature map is '{layer.name}'."]
    options["wrt"], options["of"] = [name_of(value) for value in places.values()], [name_of(scores)]
    return Explained(scores, places, notes)


def _scores(catalogue: Catalogue, selectors: list[str]) -> ir.Value:
    outputs = catalogue.select_floats("--of", selectors, catalogue.outputs) or catalogue.outputs
    outputs = outputs if selectors else [value for value in outputs if value.name == "logits"] or outputs
    if len(outputs) != 1:
        choices = list_names(map(name_of, outputs)) or "an inner value"
        raise UsageError(f"explain needs one output of scores. Name it with --of, from {choices}.")
    squashing = made_by(behind(outputs[0], VIEWS | COPYING), *_SQUASHING)
    scores = input_of(squashing) if squashing else outputs[0]
    if (shape := facts_of(scores).shape) is not None and (not shape or sum(size != 1 for size in shape[1:]) > 1):
        raise UsageError(f"'{scores.name}' is no row of scores for each example. Name a value that is with --of.")
    return scores


def _embedding(ids: ir.Value, model: ir.Model) -> tuple[int, ir.Value] | None:
    """The number of rows of the table that `ids` are looked up in, and the floats that come out."""
    for node in model.graph:
        is_lookup = (
            node.op_type in ("Gather", "GatherBlockQuantized") and behind(input_of(node, 1), VIEWS | COPYING) is ids
        )
        table = stored_tensor(behind(input_of(node), VIEWS | COPYING | DEQUANTIZERS)) if is_lookup else None
        if table is not None and table.shape.rank() >= 2:
            floats = (y for y in (node.outputs[0], *_read_out(node.outputs[0])) if facts_of(y).is_float)
            return next(((table.shape.numpy()[0], y) for y in floats), None)
    return None


def _read_out(levels: ir.Value) -> Iterator[ir.Value]:
    return (node.outputs[0] for node in levels.consumers() if operator_name(node) in DEQUANTIZERS)


def _feature_map(image: ir.Value, catalogue: Catalogue, layer: str | None, nodes: list[ir.Node]) -> ir.Value:
    """By default, the last value that still has a convolution's layout and more than one pixel."""
    maps: list[ir.Value] = []
    for node in nodes:
        keeps = operator_name(node) in _KEEPING_MAPS or node.op_type.endswith(("BatchNormalization", "Pool"))
        if "Conv" in node.op_type or (keeps and not set(maps).isdisjoint(node.inputs)):
            maps += [y for y in node.outputs[:1] if set((facts_of(y).shape or ())[2:]) != {1}]
    named = catalogue.select_floats("--layer", [layer], maps) if layer else [y for y in maps if facts_of(y).is_float]
    rank = facts_of(image).rank or 0
    if not named or rank < 3 or facts_of(named[-1]).rank != rank:
        raise UsageError(
            f"gradcam needs a feature map with the axes of '{image.name}'. Give --layer, or another --method."
        )
    return named[-1]
