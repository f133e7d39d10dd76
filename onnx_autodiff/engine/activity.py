"""Which values are *active*: they depend on a `wrt` value, and an `of` value depends on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.engine.edges import ANY, BLOCKING, INFLUENCING, LIVE, Edge, Edges, is_expandable
from onnx_autodiff.graph.scopes import nested, operator_name, outermost, walk
from onnx_autodiff.graph.validate import callers_first
from onnx_autodiff.prepare.expand.registry import expand
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.rules.custom import bind_rules
from onnx_autodiff.rules.registry import Flow, Rule, rule_of


@dataclass(frozen=True)
class _Region:
    """The graph that is differentiated, or a function that it calls."""

    edges: Edges
    varied: set[ir.Value]
    ends: list[ir.Value]


class Activity:
    """A function's values are active if they are so at any of its calls."""

    def __init__(self, model: ir.Model, graph: ir.Graph, wrt: Iterable[ir.Value], of: Iterable[ir.Value]) -> None:
        self.model = model
        self.varied: set[ir.Value] = set()
        self.useful: set[ir.Value] = set()
        self._regions: list[_Region] = []
        self._calls: dict[ir.OperatorIdentifier, list[ir.Node]] = defaultdict(list)
        self._across_calls: dict[ir.Value, list[Edge]] = defaultdict(list)
        self._edges_of: dict[ir.Graph | None, Edges] = {}
        edges = Edges(graph, model, {})
        self._add(graph, edges, wrt, of)
        self.ends = set(self._regions[0].ends)
        for function in callers_first(model):
            if calls := self._calls[function.identifier()]:
                starts = [p for call in calls for p, value in zip(function.inputs, call.inputs) if value in self]
                ends = [r for call in calls for r, value in zip(function.outputs, call.outputs) if value in self]
                self._add(function.graph, edges.of_callee(function), starts, ends)
                self._link(function, calls)

    def __contains__(self, value: object) -> bool:
        return value in self.varied and value in self.useful

    def nodes(self) -> list[ir.Node]:
        """The nodes that a gradient passes, or would have to, in order."""
        return list(dict.fromkeys(edge.node for edge in self._active(LIVE)))

    def edges(self) -> Iterator[Edge]:
        return self._active(LIVE)

    def leaving(self, value: ir.Value) -> list[Edge]:
        """The edges that a gradient could pass, active or not. They also lead into and out of functions."""
        own = self._edges_of.get(value.graph, self._regions[0].edges).leaving(value)
        return [e for e in (*own, *self._across_calls.get(value, ())) if e.source is value and e.flow in LIVE]

    def entering(self, value: ir.Value) -> list[Edge]:
        own = self._edges_of.get(value.graph, self._regions[0].edges).entering(value)
        return [e for e in (*own, *self._across_calls.get(value, ())) if e.target is value and e.flow in LIVE]

    def passing(self) -> set[ir.Value]:
        """The values whose gradient goes on to what they were computed from."""
        return {edge.target for edge in self._active(LIVE)}

    def blocked_edges(self) -> list[Edge]:
        return list(self._active(BLOCKING))

    def flat_edges(self) -> list[Edge]:
        """Where a result depends on a `wrt` value, but with a derivative of zero."""
        found = []
        for region in self._regions:
            influencing = region.edges.upstream(region.ends, INFLUENCING)
            flat = (edge for edge in region.edges.all if edge.flow is Flow.FLAT)
            found += [edge for edge in flat if edge.source in region.varied and edge.target in influencing]
        return found

    def cuts(self, value: ir.Value) -> list[Edge]:
        """Where the paths from `value` to the results stop carrying a gradient."""
        region = self._regions[0]
        reached, leading = region.edges.downstream([value]), region.edges.upstream(region.ends, ANY)
        found = [e for e in region.edges.all if e.flow not in LIVE and e.source in reached and e.target in leading]
        return [edge for edge in found if edge.flow is not Flow.STRUCTURAL] or found

    def _active(self, flows: Collection[Flow]) -> Iterator[Edge]:
        for region in self._regions:
            yield from (e for e in region.edges.all if e.flow in flows and e.source in self and e.target in self)

    def _link(self, function: ir.Function, calls: list[ir.Node]) -> None:
        self._edges_of |= dict.fromkeys(nested(function.graph), self._regions[-1].edges)
        for call in calls:
            for source, target in (*zip(call.inputs, function.inputs), *zip(function.outputs, call.outputs)):
                if source is not None:
                    edge = Edge(source, target, Flow.DIFFERENTIABLE, call)
                    self._across_calls[source].append(edge)
                    self._across_calls[target].append(edge)

    def _add(self, graph: ir.Graph, edges: Edges, wrt: Iterable[ir.Value], of: Iterable[ir.Value]) -> None:
        region = _Region(edges, edges.downstream(wrt), list(of))
        self._regions.append(region)
        self.varied |= region.varied
        self.useful |= edges.upstream(region.ends)
        for node in walk(graph) if self.model.functions else ():
            if rule_of(node) is None:
                self._calls[node.op_identifier()].append(node)


def expand_active(
    model: ir.Model,
    graph: ir.Graph,
    wrt: Collection[ir.Value],
    of: Collection[ir.Value],
    rules: Mapping[str, Rule] | None = None,
) -> Activity:
    """Expand the operators that a gradient must pass and that have no rule, and return the activity after that.

    The user's `rules` also apply to the nodes that an operator expands to.
    """
    while True:
        bind_rules(model, rules or {})
        activity = Activity(model, graph, wrt, of)
        pending = [node for node in activity.nodes() if is_expandable(node, model)]
        if not pending:
            return activity
        expand(model, outermost(pending))
        if graph is model.graph:
            refresh_facts(model)


def expand_everything(model: ir.Model, but: Container[str] = ()) -> None:
    """For an analysis that knows only the plain operators, and must also look where no gradient passes."""
    while pending := [
        node for node in walk(model.graph) if is_expandable(node, model) and operator_name(node) not in but
    ]:
        expand(model, outermost(pending))
        refresh_facts(model)
