"""Reverse mode: one walk backwards over a sorted graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine import cotangents
from onnx_autodiff.engine.activity import Activity
from onnx_autodiff.engine.diagnosis import refused
from onnx_autodiff.errors import NotDifferentiableError, Unsupported
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.rules.registry import Grads, Rule, rule_of

Contributions = Iterable[tuple[ir.Value, Tensor]]
Structure = Callable[[ir.Node, Grads], Contributions]


class Sweep:
    """Writes backward passes with the current builder. `structure` handles the nodes that call graphs."""

    def __init__(self, activity: Activity, structure: Structure) -> None:
        self._activity, self._structure = activity, structure
        self._passing = activity.passing()
        self._is_finite = not any(map(self._is_unbounded, activity.nodes()))

    def __call__(self, graph: ir.Graph, seeds: Contributions) -> dict[ir.Value, Tensor]:
        """The gradient of each active value of `graph` that the seeds reach, and of each that it captures."""
        totals: dict[ir.Value, Tensor] = {}

        def accumulate(contributions: Contributions) -> None:
            for value, g in contributions:
                g = cotangents.label(g, Tensor(value))
                total = cotangents.add(totals[value], g) if value in totals else g
                totals[value] = cotangents.label(total, Tensor(value))

        accumulate(seeds)
        for node in reversed(list(graph)):
            incoming = [totals.get(value) if value in self._activity else None for value in node.outputs]
            if any(g is not None for g in incoming) and not self._passing.isdisjoint(node.outputs):
                current_builder().work_for(node, "grad")
                rule = rule_of(node)
                accumulate(self._structure(node, incoming) if rule is None else self._apply(rule, node, incoming))
        return totals

    def _apply(self, rule: Rule, node: ir.Node, incoming: Grads) -> Iterator[tuple[ir.Value, Tensor]]:
        model, g = self._activity.model, incoming if rule.all_outputs else incoming[0]
        if g is None:
            return
        try:
            results = rule.formula(Call(node, model, self._activity, self._is_finite), g)
        except Unsupported as error:
            raise NotDifferentiableError([refused(node, model, str(error))]) from error
        grads = [results] if isinstance(results, Tensor) else list(results)
        for position, index in enumerate(range(len(node.inputs)) if rule.wrt is None else rule.wrt):
            value = node.inputs[index] if index < len(node.inputs) else None
            if value is None or value not in self._activity:
                continue
            if position >= len(grads):
                reason = f"its rule returned no entry for input {index}"
                raise NotDifferentiableError([refused(node, model, reason, "Return one for each input in `wrt`")])
            if (grad := grads[position]) is not None:
                yield value, sum_to(grad, Tensor(value)) if rule.broadcasts else grad

    def _is_unbounded(self, node: ir.Node) -> bool:
        rule = rule_of(node)
        return rule is not None and rule.unbounded is not None and rule.unbounded(Call(node, self._activity.model))
