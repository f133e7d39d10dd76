"""Reverse mode: one walk backwards over a sorted graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator

import onnx_ir as ir

from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine import cotangents
from onnx_autodiff.engine.activity import Activity
from onnx_autodiff.engine.diagnosis import refused
from onnx_autodiff.errors import NotDifferentiableError, Unsupported
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.rules.registry import Grads, rule_of

Contributions = Iterable[tuple[ir.Value, Tensor]]
Structure = Callable[[ir.Node, Grads], Contributions]
Pass = Callable[[ir.Graph, Contributions], dict[ir.Value, Tensor]]  # A sweep in either direction


class Sweep:
    """Writes backward passes with the current builder. `structure` handles the nodes that call graphs."""

    def __init__(self, activity: Activity, structure: Structure, stage: str) -> None:
        self.activity, self._structure, self._stage = activity, structure, stage
        self._passing = activity.passing()
        self._is_finite = not any(map(self._is_unbounded, activity.nodes()))

    def __call__(self, graph: ir.Graph, seeds: Contributions) -> dict[ir.Value, Tensor]:
        """The gradient of each active value of `graph` that the seeds reach, and of each that it captures."""
        totals: dict[ir.Value, Tensor] = {}
        accumulate(totals, seeds)
        for node in reversed(list(graph)):
            incoming = [totals.get(value) if value in self.activity else None for value in node.outputs]
            if any(g is not None for g in incoming) and self.passes(node):
                current_builder().work_for(node, self._stage)
                accumulate(totals, self.pull_back(node, incoming, self.activity))
        return totals

    def passes(self, node: ir.Node) -> bool:
        return not self._passing.isdisjoint(node.outputs)

    def call(self, node: ir.Node, wanted: Container[ir.Value]) -> Call:
        return Call(node, self.activity.model, wanted, self._is_finite)

    def pull_back(self, node: ir.Node, incoming: Grads, wanted: Container[ir.Value]) -> Contributions:
        """What `node` adds to the gradients of the `wanted` values that it reads."""
        rule = rule_of(node)
        if rule is None:
            return [(value, g) for value, g in self._structure(node, incoming) if value in wanted]
        results = ((node.inputs[index], g) for index, g in rule_results(self.call(node, wanted), incoming))
        return [(x, sum_to(g, Tensor(x)) if rule.broadcasts else g) for x, g in results if x is not None]

    def _is_unbounded(self, node: ir.Node) -> bool:
        rule = rule_of(node)
        return rule is not None and rule.unbounded is not None and rule.unbounded(Call(node, self.activity.model))


def accumulate(totals: dict[ir.Value, Tensor], contributions: Contributions) -> None:
    for value, g in contributions:
        g = cotangents.label(g, Tensor(value))
        totals[value] = cotangents.label(cotangents.add(totals[value], g), Tensor(value)) if value in totals else g


def rule_results(n: Call, incoming: Grads) -> Iterator[tuple[int, Tensor]]:
    """What the rule gives for each input that `n` wants, by its position, before any sum over broadcast axes."""
    node, model, rule = n.node, current_builder().model, rule_of(n.node)
    assert rule is not None
    if (g := incoming if rule.all_outputs else incoming[0]) is None:
        return
    try:
        results = rule.formula(n, g)
    except Unsupported as error:
        raise NotDifferentiableError([refused(node, model, str(error))]) from error
    grads = [results] if isinstance(results, Tensor) else list(results)
    for position, index in enumerate(range(len(node.inputs)) if rule.wrt is None else rule.wrt):
        if not n.wants(index):
            continue
        if position >= len(grads):
            reason = f"its rule returned no entry for input {index}"
            raise NotDifferentiableError([refused(node, model, reason, "Return one for each input in `wrt`")])
        if (grad := grads[position]) is not None:
            yield index, grad
