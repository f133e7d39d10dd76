"""Finding the nodes at which a path that is not taken could make a NaN, by multiplying its zero with an infinity.

That takes two things on one path: a node that *discards* a value, and a *steep* one, whose slope may not be finite.
Most graphs lack one of the two, and then nothing is added to them. `guards.py` has what is added to the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.engine.activity import Activity
from onnx_autodiff.engine.edges import Edge
from onnx_autodiff.graph.scopes import all_nodes, behind, operator_name, standard, subgraphs
from onnx_autodiff.graph.state import is_data
from onnx_autodiff.graph.tensors import chunks, stored_tensor
from onnx_autodiff.graph.traits import ELEMENTWISE, MOVING
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.rules.slopes import (
    CURVED,
    FADING_AS_A_POWER,
    FADING_EXPONENTIALLY,
    GATES,
    HIDING,
    ROUTING,
    ROW_BY_ROW,
    SELECTING,
    SUMMING_ROWS,
    Growth,
    growth,
)
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.shapes.signs import Sign, exponents, signs

_NEARBY = ELEMENTWISE | ROUTING | SELECTING
# A class that a loss picks, or attention's weights, are no place to hide a NaN: it has spread through its row before.
_CONFINING = (_NEARBY - {"GatherElements"}) | ROW_BY_ROW | SUMMING_ROWS
_Follows = Callable[[Edge], bool]


class Hazards:
    """For a sweep in one direction. With `sparse_seeds`, a zero in a seed counts as discarded too."""

    def __init__(self, activity: Activity, *, is_forward: bool = False, sparse_seeds: bool = False) -> None:
        self.is_forward, self._activity, self._sparse_seeds = is_forward, activity, sparse_seeds
        self._sign = signs(activity.varied)
        nodes = all_nodes(activity.model)
        self._growth = {n: kind for n in nodes if n.outputs[0] in activity.useful and (kind := growth(n, self._sign))}
        self._hidden = self._find_hidden(nodes)
        self.unsafe = self._find_unsafe(nodes)
        readers = (edge.node for value in self.unsafe for edge in activity.leaving(value) if self._is_upset(edge))
        tested = (node for value in self._tested(nodes) if (node := value.producer()) and _is(node, ROW_BY_ROW))
        self._steep = {node for node in (*self._growth, *readers, *tested) if node.outputs[0] in activity}
        # An infinite result that goes on into a product spoils the outputs anyway. An infinite slope alone does not.
        roots = self._beyond(node for node in self._steep if self._growth.get(node) is Growth.ROOT)
        self._unbounded = self._onward(roots) | self._onward(self._beyond(self._steep), _is_nearby)

    def is_finite(self, node: ir.Node) -> bool:
        """Whether all that the sweep brings to `node` is finite, wherever the model's outputs are."""
        return not self._unbounded or self._unbounded.isdisjoint(self._before(node))

    def meets_zeros(self, node: ir.Node) -> bool:
        """Whether `node` is steep, and the sweep may bring it the zero of a discarded path."""
        return node in self._steep and any(map(self.may_be_discarded, self._before(node)))

    def may_be_discarded(self, value: ir.Value) -> bool:
        return self._sparse_seeds or value in self._discardable

    @functools.cached_property
    def followed(self) -> set[ir.Value]:
        """The values between discarding nodes and steep ones, of which a run must know the live elements."""
        starts = (v for node in self._steep if _is(node, ELEMENTWISE) for v in self._before(node))
        region = self._reach(starts, _is_nearby, forwards=not self.is_forward)
        return set(filter(self.may_be_discarded, region & self._activity.varied))

    def discards(self, node: ir.Node, x: ir.Value) -> bool:
        """Whether a slope of zero by its input `x` outweighs any infinity that it may meet."""
        operator = operator_name(node)
        if operator == "Mul":
            return any(self._is_mask(factor) for factor in node.inputs if factor and factor is not x)
        if operator in FADING_EXPONENTIALLY or operator in ("Softmax", "ReduceLogSumExp"):
            return x not in self._after_logarithm
        if operator in FADING_AS_A_POWER:
            fades = x is node.inputs[FADING_AS_A_POWER[operator]] and (
                operator != "Pow" or max(exponents(node) or [0]) < 0
            )
            return fades and x in self.unsafe and x not in self._after_logarithm and x not in self._after_pole
        return (
            operator in GATES
            or operator in SELECTING
            or bool(subgraphs(node))
            or (operator == "Concat" and self.is_forward)
        )

    def may_be_undone(self, node: ir.Node) -> bool:
        """Whether a logarithm or a quotient may bring back what `node` lets underflow."""
        return node.outputs[0] in self._before_pole

    @functools.cached_property
    def _discardable(self) -> set[ir.Value]:
        edges = (edge for edge in self._activity.edges() if self.discards(edge.node, edge.source))
        return self._onward(edge.target if self.is_forward else edge.source for edge in edges)

    @functools.cached_property
    def _after_logarithm(self) -> set[ir.Value]:
        return self._reach(self._results(Growth.LOGARITHM), _is_nearby, forwards=True)

    @functools.cached_property
    def _after_pole(self) -> set[ir.Value]:
        """The exponential of a pole grows as fast as an overflow."""
        return self._reach(
            self._results(Growth.POLE), lambda e: _is_nearby(e) and not _is(e.node, FADING_EXPONENTIALLY), forwards=True
        )

    @functools.cached_property
    def _before_pole(self) -> set[ir.Value]:
        poles = (node for node in self._growth if _is(node, ("Log", "ReduceLogSum", *FADING_AS_A_POWER)))
        return self._reach(
            (node.outputs[0] for node in poles if self._growth[node] is not Growth.ROOT), _is_nearby, forwards=False
        )

    def _results(self, kind: Growth) -> list[ir.Value]:
        return [node.outputs[0] for node in self._steep if self._growth.get(node) is kind]

    def _is_mask(self, factor: ir.Value) -> bool:
        """A factor that is computed from the other one may vanish just as fast as that grows."""
        if self._sign(factor) is Sign.CLEAR or all(facts_of(factor).numbers or [0]):
            return False
        return factor not in self._activity.varied or is_data(behind(factor, MOVING), self._activity.model)

    def _find_hidden(self, nodes: list[ir.Node]) -> set[ir.Value]:
        """The values whose every path to the outputs leads through a selection, and which may thus hold anything."""
        activity, hidden = self._activity, set()

        def hides(edge: Edge) -> bool:
            dropped = (edge.node.inputs[index] for index in HIDING.get(operator_name(edge.node), ()))
            is_confined = edge.target in hidden and (_is(edge.node, _CONFINING) or _is_link(edge))
            is_summary = edge.node.op_identifier() in activity.model.functions and not _is_link(edge)
            return edge.target not in activity.useful or is_summary or is_confined or edge.source in dropped

        pending = [x for node in standard(nodes, *HIDING) for x in node.inputs if x in activity.useful and x]
        while pending:
            value = pending.pop()
            if value not in hidden and value not in activity.ends and all(map(hides, activity.leaving(value))):
                hidden.add(value)
                pending += (edge.source for edge in activity.entering(value))
        return {value for value in hidden if facts_of(value).is_float}

    def _find_unsafe(self, nodes: list[ir.Node]) -> set[ir.Value]:
        """The values that may not be finite. Inputs are trusted, unless the model could hide their faults."""
        model, hidden = self._activity.model, self._hidden
        suspects = (v for v in hidden if is_data(v, model) or (v not in self._activity.varied and _stores_infinity(v)))
        fills = (x for node in standard(nodes, "Where", "Add", "Mul") for x in node.inputs if x and _is_infinity(x))
        computed = [*(node.outputs[0] for node in self._growth), *fills, *self._tested(nodes)]
        unsafe = self._reach(computed, lambda edge: _is_nearby(edge) or edge.target in hidden, forwards=True)
        return unsafe | self._reach(suspects, lambda edge: edge.target in hidden, forwards=True)

    def _tested(self, nodes: list[ir.Node]) -> list[ir.Value]:
        with_itself = [node for node in standard(nodes, "Equal") if node.inputs[0] is node.inputs[1]]
        tests = (*standard(nodes, "IsNaN", "IsInf"), *with_itself)
        return [x for node in tests for x in node.inputs[:1] if x in self._hidden and x]

    def _is_upset(self, edge: Edge) -> bool:
        """Whether the node's slope is not finite where its input is not."""
        is_wide = _is(edge.node, ROW_BY_ROW) or _is(edge.node, SUMMING_ROWS)
        return edge.target in self._hidden if is_wide else _is(edge.node, CURVED)

    def _before(self, node: ir.Node) -> Iterable[ir.Value]:
        """The values from which the sweep comes to `node`."""
        return filter(None, node.inputs) if self.is_forward else node.outputs

    def _beyond(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        return [v for n in nodes for v in (n.outputs if self.is_forward else n.inputs) if v and v in self._activity]

    def _onward(self, values: Iterable[ir.Value], follows: _Follows = lambda edge: True) -> set[ir.Value]:
        return self._reach(values, follows, forwards=self.is_forward)

    def _reach(self, values: Iterable[ir.Value], follows: _Follows, *, forwards: bool) -> set[ir.Value]:
        if forwards:
            return set(closure(values, lambda v: (edge.target for edge in self._activity.leaving(v) if follows(edge))))
        return set(closure(values, lambda v: (edge.source for edge in self._activity.entering(v) if follows(edge))))


def _is(node: ir.Node, operators: Container[str]) -> bool:
    return operator_name(node) in operators


def _is_link(edge: Edge) -> bool:
    """Whether it only takes a value into or out of a subgraph or a function."""
    return bool(subgraphs(edge.node)) or edge.target.producer() is not edge.node or edge.source not in edge.node.inputs


def _is_nearby(edge: Edge) -> bool:
    return _is(edge.node, _NEARBY) or _is_link(edge)


def _is_infinity(value: ir.Value) -> bool:
    facts = facts_of(value)
    return facts.content is not None and facts.is_float and not all(map(math.isfinite, facts.numbers or ()))


def _stores_infinity(value: ir.Value) -> bool:
    tensor = stored_tensor(value)
    return tensor is not None and not all(np.isfinite(chunk).all() for chunk in chunks(tensor))
