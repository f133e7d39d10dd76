"""Finding the layers that an exporter spelled out, so that each is differentiated as a whole.

Only a pattern's last node is replaced. The others stay for whatever else reads them, so a match is always safe, unless
the user wants the gradient of a value inside it.
"""

from __future__ import annotations

from collections.abc import Callable, Container

import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.scopes import all_nodes, operator_name, standard
from onnx_autodiff.prepare.recognise import gates, norms, pools, softmaxes
from onnx_autodiff.prepare.recognise.matcher import Matcher, NoMatch
from onnx_autodiff.shapes.facts import facts_of

# By the operator that each pattern ends in, and the operators of which the model must have one for it to occur.
_PATTERNS: list[tuple[Callable[[Matcher, Tensor], Tensor], tuple[str, ...], tuple[str, ...]]] = [
    (norms.layer_norm, ("Add",), ("Sqrt",)),
    (norms.rms_norm, ("Mul", "Div"), ("Sqrt",)),
    (gates.gated, ("Mul",), ("Erf", "Tanh", "Sigmoid")),
    (pools.pooled_relu, ("MaxPool",), ("Relu",)),
    (softmaxes.softmax_of_rows, ("Reshape",), ("Softmax",)),
    (softmaxes.scaled_scores, ("Mul", "Div"), ("Softmax",)),
    (softmaxes.attention, ("MatMul",), ("Softmax",)),
    (softmaxes.picked_log_probability, ("GatherElements",), ("LogSoftmax",)),
]


def recognise_layers(model: ir.Model, pinned: Container[ir.Value]) -> None:
    """No pattern reaches through a `pinned` value, or takes it for a constant."""
    matcher, present = Matcher(pinned), set(map(operator_name, all_nodes(model)))
    for pattern, endings, witnesses in _PATTERNS:

        def attempt(n: Call, pattern: Callable[[Matcher, Tensor], Tensor] = pattern) -> Tensor | None:
            try:
                return pattern(matcher, n.output)
            except NoMatch:
                return None

        if not present.isdisjoint(witnesses):
            nodes = standard(all_nodes(model), *endings)
            rewrite(model, [n for n in nodes if facts_of(n.outputs[0]).dtype == ir.DataType.FLOAT], "whole", attempt)
