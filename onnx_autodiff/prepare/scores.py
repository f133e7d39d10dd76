"""What a value holds: logits, probabilities or their logarithms. Each operator hands that fact on, or ends it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.graph.scopes import CONTROL_FLOW, behind, made_by, operator_name, reads, subgraphs
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import MOVING, REARRANGING
from onnx_autodiff.graph.walks import each, memoized
from onnx_autodiff.prepare.expand.classical import ONE_OF_SEVERAL
from onnx_autodiff.prepare.logarithms import normalized
from onnx_autodiff.primitives.stop import STOP
from onnx_autodiff.primitives.straight_through import STRAIGHT_THROUGH
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.shapes.signs import Sign, signs

_SLACK = 1e-3  # For an epsilon that was added, or weights that add up to 1 but for rounding
_SOURCES = {
    **dict.fromkeys(("Softmax", "com.microsoft.QLinearSoftmax"), Scores.PROBABILITIES),
    "ai.onnx.ml.TreeEnsembleClassifier": Scores.PROBABILITIES,
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "com.microsoft.QLinearSigmoid"), Scores.SIGMOIDS),
}
# The result is made of the first input's elements, or of averages of them.
KEEPING = MOVING | {
    *("Pad", "Resize", "Dropout", "Relu", "Abs", "QuantizeLinear", "DequantizeLinear", STOP, STRAIGHT_THROUGH),
    *("ReduceMean", "ReduceMax", "ReduceMin", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
    *("ai.onnx.ml.ArrayFeatureExtractor", "com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"),
}
_JOINING = ("Concat", "Where", "Max", "Min", "Mean")
_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Div")

Place = tuple[ir.Value, tuple[ir.Node, ...]]  # A value, and the calls that lead to its function


@dataclass(frozen=True)
class _Fact:
    """Without `scores`, it is a constant. Its elements lie from `low` to `high`."""

    scores: Scores | None
    low: float = 0
    high: float = 1

    @property
    def is_probability(self) -> bool:
        return self.scores in (Scores.PROBABILITIES, Scores.SIGMOIDS)


_LOGITS, _LOGARITHMS = _Fact(Scores.LOGITS, -math.inf, math.inf), _Fact(Scores.LOG_PROBABILITIES)
_UNCLEAR = _Fact(Scores.PROBABILITIES, -math.inf, math.inf)


def scores_of(value: ir.Value, model: ir.Model) -> Scores | None:
    """None if it is made from probabilities, but may be none itself."""
    fact = memoized(functools.partial(_fact, model, signs(())))((value, ()))
    if not fact.is_probability or (fact.low >= -_SLACK and fact.high <= 1 + _SLACK):
        return fact.scores or Scores.LOGITS
    is_squashed = fact.scores is Scores.SIGMOIDS and -math.inf < fact.low < 0
    return Scores.LOGITS if is_squashed else None


def across_graphs(place: Place, model: ir.Model) -> list[Place]:
    """Where a value comes from, if that is inside a subgraph or function, or outside one."""
    (value, calls), node = place, place[0].producer()
    if node is None:
        pairs = zip(model.functions[calls[-1].op_identifier()].inputs, calls[-1].inputs) if calls else ()
        return [(outer, calls[:-1]) for inner, outer in pairs if inner is value and outer is not None]
    index = node.outputs.index(value)
    if (callee := model.functions.get(node.op_identifier())) is not None:
        return [(callee.outputs[index], (*calls, node))]
    bodies = subgraphs(node) if operator_name(node) in CONTROL_FLOW else []
    return [(body.outputs[index + (node.op_type == "Loop")], calls) for body in bodies]


def _fact(model: ir.Model, sign: Callable[[ir.Value], Sign], place: Place) -> Generator[Place, _Fact, _Fact]:
    (value, calls), node = place, place[0].producer()
    if origins := across_graphs(place, model):
        return _joined((yield from each(origins)))
    if numbers := facts_of(value).numbers:
        return _Fact(None, min(numbers), max(numbers))
    if facts_of(value).dtype == ir.DataType.BOOL:
        return _Fact(None)
    if node is None or not node.inputs:
        return _LOGITS if stored_tensor(value) is None else _Fact(None, -math.inf, math.inf)
    operator, inputs = operator_name(node), [(x, calls) for x in node.inputs if x is not None]
    if operator in _SOURCES:
        return _Fact(Scores.PROBABILITIES if ONE_OF_SEVERAL in node.meta else _SOURCES[operator])
    if operator == "ai.onnx.ml.SVMClassifier" and node.attributes.get_floats("prob_a"):
        return _Fact(Scores.PROBABILITIES)
    if operator == "LogSoftmax":
        return _LOGARITHMS
    if operator in ("Tanh", "Erf", "Softsign"):
        return _Fact(Scores.LOGITS, -1, 1)
    if operator == "Reciprocal":
        return _computed("Div", _Fact(None, 1, 1), (yield inputs[0]))
    if operator in _JOINING or operator in _ARITHMETIC:
        operands: list[_Fact] = yield from each(inputs[operator == "Where" :])
        if operator == "Div" and normalized(node) and (operands[0].is_probability or sign(inputs[0][0])):
            return _Fact(Scores.PROBABILITIES)
        if operator == "Div" and (total := made_by(inputs[1][0], "Add")) and inputs[0][0] in total.inputs:
            terms: list[_Fact] = yield from each((x, calls) for x in reads(total))
            if all(term.low >= 0 and term.scores is not Scores.LOG_PROBABILITIES for term in terms):
                return _Fact(Scores.SIGMOIDS)  # As in exp(z) / (1 + exp(z))
        if operator in _ARITHMETIC:
            return functools.reduce(functools.partial(_computed, operator), operands)
        joined = _joined(operands)
        return (
            replace(joined, scores=Scores.PROBABILITIES) if joined.is_probability and _has_complements(node) else joined
        )
    if not (operator in KEEPING or operator in ("Log", "Exp", "Clip", "ReduceSum") or normalized(node)):
        return _LOGITS
    first = yield inputs[0]
    if operator == "Log":
        return _LOGARITHMS if first.is_probability else _LOGITS
    if operator == "Exp":
        return _Fact(Scores.PROBABILITIES) if first == _LOGARITHMS else replace(_LOGITS, low=0)
    if operator == "Clip":
        bounds = [number for x, _ in inputs[1:] for number in facts_of(x).numbers or ()]
        is_unit = len(bounds) == 2 and bounds[0] >= 0 and bounds[1] <= 1
        return _Fact(first.scores if first.is_probability else Scores.SIGMOIDS) if is_unit else first
    if operator == "ReduceSum":
        return _UNCLEAR if first.is_probability else _LOGITS
    if normalized(node):
        return _Fact(Scores.PROBABILITIES) if first.is_probability or sign(inputs[0][0]) else _LOGITS
    return first


def _joined(facts: list[_Fact]) -> _Fact:
    kinds = {fact.scores for fact in facts} - {None}
    if not any(fact.is_probability for fact in facts) and kinds:
        return _LOGARITHMS if kinds == {Scores.LOG_PROBABILITIES} else _LOGITS
    if not kinds <= {Scores.PROBABILITIES, Scores.SIGMOIDS}:
        return _UNCLEAR
    scores = Scores.PROBABILITIES if len(kinds) > 1 else next(iter(kinds), None)
    return _Fact(scores, min(fact.low for fact in facts), max(fact.high for fact in facts))


def _computed(operator: str, a: _Fact, b: _Fact) -> _Fact:
    """A probability that scales or shifts other numbers is only a gate. Logits squashed from 0 to 1 are a sigmoid."""
    kinds = {a.scores, b.scores} - {None}
    if kinds != {Scores.LOGITS} and not all(fact.is_probability or fact.scores is None for fact in (a, b)):
        return _joined([a, b]) if operator in ("Add", "Sum") and Scores.LOGITS not in kinds else _LOGITS
    if operator == "Div" and b.low <= 0 <= b.high:
        return replace(_joined([a, b]), low=-math.inf, high=math.inf)
    compute = {"Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}.get(operator, np.add)
    with np.errstate(all="ignore"):
        ends = np.nan_to_num(compute.outer([a.low, a.high], [b.low, b.high]), posinf=np.inf, neginf=-np.inf)
    result = replace(_joined([a, b]), low=float(ends.min()), high=float(ends.max()))
    is_squashed = kinds == {Scores.LOGITS} and 0 <= result.low < result.high <= 1
    return replace(result, scores=Scores.SIGMOIDS) if is_squashed else result


def _has_complements(node: ir.Node) -> bool:
    """scikit-learn writes a binary classifier's two columns as 1 - p and p."""
    parts = [behind(x, REARRANGING) for x in node.inputs if x is not None]
    differences = (maker for x in parts if (maker := made_by(x, "Sub")))
    return any(x is not None and behind(x, REARRANGING) in parts for maker in differences for x in maker.inputs[1:])
