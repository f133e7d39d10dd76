"""The layers of a source, as far as an edit needs to know them: its linear ones, and the one that it ends in."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.edits.adapters import bases_in
from onnx_autodiff.edits.stored_weights import prepare_with_homes
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.scopes import (
    behind,
    downstream,
    input_of,
    made_by,
    name_of,
    operator_name,
    required_inputs,
    values_by_name,
)
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import COPYING, DEQUANTIZERS, REARRANGING, VIEWS
from onnx_autodiff.prepare.expand.classical import LINEAR_MODELS
from onnx_autodiff.prepare.scores import scores_of
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.shapes.facts import Facts, facts_of

LOGITS = "logits"
_USUAL_OUTPUTS = (LOGITS, "sentence_embedding", "last_hidden_state")
_AFTER_A_LAYER = VIEWS | COPYING
_AFTER_THE_LAST = _AFTER_A_LAYER | {
    *("Softmax", "LogSoftmax", "Sigmoid", "Transpose", "GlobalAveragePool", "ReduceMean", "Resize", "Dropout"),
    *("Gather", "GatherND", "GatherElements", "Slice", "QuantizeLinear", *DEQUANTIZERS, "ai.onnx.ml.Normalizer"),
}


@dataclass(frozen=True)
class Layer:
    """A product of `operand` and the stored `weight`. `shape` is [outputs, inputs, *kernel], if that is stored."""

    node: ir.Node
    operand: ir.Value
    weight: str = ""
    shape: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.node.op_type} node '{origin_of(self.node)}'"


class Outline:
    """Its values are the source's own. `varying` are those that depend on the inputs."""

    def __init__(self, source: ir.Model) -> None:
        self.source, (self.prepared, self._homes) = source, prepare_with_homes(source)
        self.values, self.twins = values_by_name(source.graph), values_by_name(self.prepared.graph)
        self.catalogue, self.inputs = Catalogue(self.prepared), required_inputs(source.graph)
        self.varying = downstream(self.inputs, source.graph)

    def facts(self, value: ir.Value) -> Facts:
        return facts_of(self.twins[name_of(value)])

    @functools.cached_property
    def output(self) -> ir.Value:
        """The one that matters most."""
        names = [name for name in map(name_of, self.catalogue.outputs) if name in self.values]
        if not names:
            raise UsageError("the model has no float output. Name an inner value with --head-from.")
        return self.values[next((name for name in _USUAL_OUTPUTS if name in names), names[0])]

    @functools.cached_property
    def layers(self) -> dict[ir.Value, Layer]:
        """By their results."""
        stored = {
            site.result: Layer(site.node, site.operand, name, base.shape)
            for name, base in bases_in(self.source, self._homes).items()
            for site in base.sites
            if site.node.graph is self.source.graph
        }
        classical = (node for node in self.source.graph if operator_name(node) in LINEAR_MODELS)
        return stored | {node.outputs[-1]: Layer(node, input_of(node)) for node in classical}

    @functools.cached_property
    def last_layer(self) -> Layer | None:
        """None if the output is made in another way, as an encoder's is."""
        layer = self.layer_behind(self.output, _AFTER_THE_LAST)
        return layer if layer and math.prod(layer.shape[2:]) == 1 else None

    @functools.cached_property
    def gives_scores(self) -> bool:
        """Whether the output holds scores of classes, and no features."""
        scores = scores_of(self.twins[name_of(self.output)], self.prepared)
        return self.output.name == LOGITS or scores in (Scores.PROBABILITIES, Scores.LOG_PROBABILITIES)

    def layer_behind(self, value: ir.Value, through: frozenset[str] = _AFTER_A_LAYER) -> Layer | None:
        """The layer whose result has become `value` through these operators, a bias or a factor."""
        while value not in self.layers and (node := value.producer()) is not None:
            varying = [x for x in node.inputs if x is not None and x in self.varying]
            if operator_name(node) in through:
                value = input_of(node)
            elif node.op_type in ("Add", "Mul", "Div") and len(varying) == 1:
                value = varying[0]
            elif node.op_type == "Concat" and (rest := made_by(node.inputs[0], "Sub")) and varying[-1] in rest.inputs:
                value = varying[-1]  # As scikit-learn writes two classes: 1 - p, and p.
            else:
                break
        return self.layers.get(value)

    def has_class_token(self) -> bool:
        """Whether a stored vector is put before the positions, as in a vision transformer."""
        joins = (
            node for node in self.source.graph if node.op_type == "Concat" and node.attributes.get_int("axis") == 1
        )
        firsts = (stored_tensor(behind(input_of(node), REARRANGING | DEQUANTIZERS)) for node in joins)
        return any(first is not None and first.shape.rank() == 3 and first.shape[1] == 1 for first in firsts)
