"""Running a prepared model in float64: once to record it, then many times close to that record.

A replay keeps every decision of the record: integers, booleans, branches, trip counts, random draws and stopped values.
It computes only the nodes that read something changed, and unchanged means the very same array.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.randomness import draws
from onnx_autodiff.graph.scopes import operator_name, reads
from onnx_autodiff.graph.tensors import Array, read, stored_tensor, tensor_of
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.verification.budget import STEP_ELEMENTS, Budget
from onnx_autodiff.verification.reference.control import CONTROL
from onnx_autodiff.verification.reference.operators import Evaluator, Method, choose
from onnx_autodiff.verification.reference.pieces import PIECES
from onnx_autodiff.verification.reference.registry import Visit, listed
from onnx_autodiff.verification.reference.single import NodeSession
from onnx_autodiff.verification.reference.straight_through import carries_fractions, cross, in_one_type
from onnx_autodiff.verification.values import Datum, as_float, distance, flatten, is_float, unflatten

Shake = Callable[[ir.Node, Datum], Datum]  # Changes a result of the node a little


@dataclass(frozen=True)
class Step(Visit):
    captured: list[Datum]
    bodies: list[Trace]


@dataclass
class Trace:
    """One run of one graph."""

    steps: dict[ir.Node, Step] = field(default_factory=dict)
    stopped: dict[ir.Value, Datum] = field(default_factory=dict)
    anchored: dict[ir.Value, Array] = field(default_factory=dict)  # What was computed, where an anchor replaced it.


@dataclass(frozen=True)
class Record:
    given: Mapping[ir.Value, Datum]
    anchors: Mapping[ir.Value, Array]
    values: dict[ir.Value, Datum]
    trace: Trace
    graphs_run: set[ir.Graph]


@dataclass(frozen=True)
class Scope:
    opsets: dict[str, int]
    calls: tuple[ir.Node, ...] = ()


class NodeError(RunError):
    """The reference cannot compute a node."""


class Interpreter:
    def __init__(
        self,
        model: ir.Model,
        stopped: Iterable[ir.Value],
        runtime: Runtime,
        rtol: float,
        straight_through: bool = False,
    ) -> None:
        self.model, self.stopped, self.runtime, self.rtol = model, frozenset(stopped), runtime, rtol
        self.straight_through = straight_through
        self.budget = Budget.of(model, ())
        self.replayed: dict[Evaluator, set[str]] = defaultdict(set)  # The operators that each evaluator varied.
        self.methods: dict[tuple[object, ...], Method | ir.Graph] = {}
        self.stored = functools.cache(_stored)
        self.captures = functools.cache(_captures)

    def record(self, given: Mapping[ir.Value, Datum], anchors: Mapping[ir.Value, Array] | None = None) -> Record:
        """`given` holds the inputs, and may replace stored tensors. An anchor replaces a value within `rtol` of it."""
        given = {value: as_float(datum) for value, datum in given.items()}
        anchors = {value: as_float(datum) for value, datum in (anchors or {}).items()}
        run = _Run(self, given, anchors, {})
        return Record(given, anchors, run.values, run.main(None), run.graphs_run)

    def replay(
        self, record: Record, offsets: Mapping[ir.Value, Array], shake: Shake | None = None
    ) -> dict[ir.Value, Datum]:
        """Every value, after adding a flat offset to each of some values of the main graph."""
        run = _Run(self, record.given, record.anchors, offsets, shake)
        run.main(record.trace)
        return run.values


class _Run:
    def __init__(
        self,
        owner: Interpreter,
        given: Mapping[ir.Value, Datum],
        anchors: Mapping[ir.Value, Array],
        offsets: Mapping[ir.Value, Array],
        shake: Shake | None = None,
    ) -> None:
        self._shake = shake
        self._owner, self._given, self._anchors, self._offsets = owner, given, anchors, offsets
        self._generators: dict[tuple[ir.Node, ...], NodeSession] = {}
        self._elements_kept = 0
        self.values: dict[ir.Value, Datum] = {}
        self.graphs_run: set[ir.Graph] = set()

    def main(self, past: Trace | None) -> Trace:
        graph = self._owner.model.graph
        with np.errstate(all="ignore"):
            return self._graph(graph, [], Scope(graph.opset_imports), past)

    def _graph(self, graph: ir.Graph, arguments: list[Datum], scope: Scope, past: Trace | None) -> Trace:
        trace = Trace()
        self.graphs_run.add(graph)

        def define(value: ir.Value, datum: Datum) -> None:
            datum = self._given.get(value, datum)
            if value in self._anchors:
                datum = self._anchor(value, datum, trace, past)
            if value in self._owner.stopped:
                datum = trace.stopped[value] = datum if past is None else past.stopped[value]
            if value in self._offsets:
                datum = unflatten(flatten(datum) + self._offsets[value], datum)
            self.values[value] = datum

        for index, value in enumerate(graph.inputs):
            if not value.is_initializer():
                define(value, arguments[index] if index < len(arguments) else None)
        for value in graph.initializers.values():
            define(value, self._owner.stored(value))
        for node in graph:
            step = self._step(node, scope, None if past is None else past.steps[node])
            if past is None:
                trace.steps[node] = step
                self._elements_kept += STEP_ELEMENTS + sum(y.size for y in step.outputs if isinstance(y, np.ndarray))
                self._owner.budget.check(self._elements_kept)
            for value, datum in zip(node.outputs, step.outputs):
                define(value, datum if self._shake is None else self._shake(node, datum))
        return trace

    def _anchor(self, value: ir.Value, datum: Array, trace: Trace, past: Trace | None) -> Datum:
        anchor = self._anchors[value]
        if past is None and np.isfinite(anchor).all() and distance(datum, anchor) <= self._owner.rtol:
            trace.anchored[value] = datum
            return anchor
        if past is None or value not in past.anchored:
            return datum
        return anchor if datum is past.anchored[value] else np.asarray(anchor + (datum - past.anchored[value]))

    def _step(self, node: ir.Node, scope: Scope, then: Step | None) -> Step:
        inputs = [None if value is None else self.values[value] for value in node.inputs]
        captured = [self.values[value] for value in self._owner.captures(node)]
        if then is not None and all(map(operator.is_, inputs + captured, then.inputs + then.captured)):
            return then
        bodies: list[Trace] = []
        try:
            outputs = self._outputs(node, inputs, scope, then, bodies)
        except NodeError:
            raise
        except (RunError, ValueError, IndexError) as error:  # The last two are how numpy refuses shapes.
            raise NodeError(f"{operator_name(node)} node '{node.name}': {error}") from error
        if then is not None:
            outputs = [now if is_float(now) else before for now, before in zip(outputs, then.outputs)]
        return Step(inputs, outputs, captured, bodies)

    def _outputs(
        self, node: ir.Node, inputs: list[Datum], scope: Scope, then: Step | None, bodies: list[Trace]
    ) -> list[Datum]:
        def run(graph: ir.Graph, arguments: list[Datum], inner: Scope = scope) -> list[Datum]:
            bodies.append(self._graph(graph, arguments, inner, None if then is None else then.bodies[len(bodies)]))
            return [self.values[value] for value in graph.outputs]

        def call(graph: ir.Graph) -> list[Datum]:
            return run(graph, inputs, Scope({**scope.opsets, **graph.opset_imports}, (*scope.calls, node)))

        name, n = operator_name(node), Attributes(node, scope.opsets)
        if then is not None:
            if self._owner.straight_through and (crossed := cross(n, then, inputs)) is not None:
                self._owner.replayed[Evaluator.NUMPY].add(name)
                return crossed
            if carries_fractions(then, inputs):
                inputs = inputs if name in CONTROL else in_one_type(n, inputs)
            elif not any(map(is_float, then.outputs)):
                return then.outputs
        if (function := self._owner.model.functions.get(node.op_identifier())) is not None:
            return call(function.graph)
        if name in CONTROL:
            return list(CONTROL[name](n, run, *inputs))
        if name == "Constant" and stored_tensor(node.outputs[0]) is not None:
            return [self._owner.stored(node.outputs[0])]
        if then is not None and name in PIECES:
            self._owner.replayed[Evaluator.NUMPY].add(name)
            return listed(PIECES[name](n, then, *inputs))
        if draws(node):
            return self._draw(n, inputs, scope)
        method = self._method(n, inputs, scope)
        if isinstance(method, ir.Graph):
            return call(method)
        if then is not None:
            self._owner.replayed[method.evaluator].add(name)
        return method.compute(inputs, then)

    def _method(self, n: Attributes, inputs: list[Datum], scope: Scope) -> Method | ir.Graph:
        key = (n.node, *((x.dtype, x.ndim) if isinstance(x, np.ndarray) else type(x) for x in inputs))
        if key not in self._owner.methods:
            self._owner.methods[key] = choose(n, scope.opsets, inputs, self._owner.runtime)
        return self._owner.methods[key]

    def _draw(self, n: Attributes, inputs: list[Datum], scope: Scope) -> list[Datum]:
        """Draw as the whole model does: in the node's own types, and with one generator for each call site."""
        typed = [value and as_float(x, facts_of(value).dtype.numpy()) for value, x in zip(n.node.inputs, inputs)]
        site = (*scope.calls, n.node)
        if site not in self._generators:
            self._generators[site] = NodeSession(n, scope.opsets, typed, self._owner.runtime)
        drawn: list[Datum] = as_float(self._generators[site](typed))
        name = operator_name(n.node)
        # Dropout also computes, which must happen in float64 here as in a replay.
        return listed(PIECES[name](n, Visit(inputs, drawn), *inputs)) if name == "Dropout" else drawn


def _stored(value: ir.Value) -> Datum:
    return as_float(read(tensor_of(value)))


def _captures(node: ir.Node) -> list[ir.Value]:
    return reads(node)[sum(value is not None for value in node.inputs) :]
