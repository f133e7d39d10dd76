"""If and Loop, which stay control flow, with one shape for each value and a constant number of trips."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import full, reshape
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import if_else, inline, loop
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.edit import set_inputs
from onnx_autodiff.graph.scopes import is_used, name_of, subgraphs, walk
from onnx_autodiff.shapes.control import makes_every_trip, stacked
from onnx_autodiff.shapes.dims import fresh
from onnx_autodiff.shapes.facts import facts_of, join, set_facts
from onnx_autodiff.targets.popart.indices import note_bound
from onnx_autodiff.targets.popart.refusals import decline
from onnx_autodiff.targets.popart.registry import form
from onnx_autodiff.targets.popart.static import is_static, known, sizes
from onnx_autodiff.targets.popart.trips import count_trips, trip_limit

_MOST_UNROLLED = 128


@form("If")
def if_(n: Call) -> list[Tensor] | None:
    condition = known(n.inputs[0])
    return None if condition is None else inline(n.graph("then_branch" if condition.item() else "else_branch"), [])


@form("Loop")
def loop_(n: Call) -> list[Tensor] | None:
    """The counter takes its shape from the trip count, and the condition may not be left out."""
    (counter, going), initial, trips = map(Tensor, n.graph("body").inputs[:2]), _initial(n), trip_limit(n.node)
    if trips is None:
        is_open = n.optional(0) is None or n.inputs[0].numbers is not None
        raise Unsupported("it has no limit on its trips" if is_open else "it gets its trip count only at run time")
    if trips == 0:
        rows = map(Tensor, n.graph("body").outputs[1 + len(initial) :])
        return [*initial, *(full([0, *sizes(row)], 0, row.dtype) for row in rows)]
    controls = constant(np.full(sizes(counter), trips, np.int64)), reshape(_first_condition(n), sizes(going))
    set_inputs(n.node, [x.value for x in (*controls, *initial)])
    note_bound(counter, trips)
    return None


def settle(n: Call, legalize: Callable[[ir.Graph], None]) -> None:
    """Legalize the bodies of an If or a Loop, and work out its results from what they have become."""
    if n.node.op_type == "If":
        _settle_if(n, legalize)
    else:
        _settle_loop(n, legalize)


def _settle_if(n: Call, legalize: Callable[[ir.Graph], None]) -> None:
    for branch in subgraphs(n.node):
        legalize(branch)
    for result, a, b in zip(n.node.outputs, *(branch.outputs for branch in subgraphs(n.node))):
        set_facts(result, join(facts_of(a), facts_of(b)).without_content())
        if is_static(a) and is_static(b) and not is_static(result):
            decline(n.node, "its branches give different shapes")


def _settle_loop(n: Call, legalize: Callable[[ir.Graph], None]) -> None:
    """A carry is taken to keep its shape, which is true by induction if one trip keeps it."""
    body, initial = n.graph("body"), _initial(n)
    for carry, x in zip(body.inputs[2:], initial):
        set_facts(carry, x.facts.without_content())
    legalize(body)
    for result, x, following in zip(n.node.outputs, initial, body.outputs[1:]):
        set_facts(result, join(x.facts, facts_of(following)).without_content())
        if is_static(x.value) and is_static(following) and not is_static(result):
            decline(n.node, "a value that it carries changes shape")
    trips = trip_limit(n.node) if makes_every_trip(n.node) else None
    for result, row in list(zip(n.node.outputs, body.outputs[1:]))[len(initial) :]:
        set_facts(result, stacked(facts_of(row), fresh() if trips is None else trips))
        if trips is None:
            decline(n.node, "it may stop early, so the number of rows that it gives depends on the data")
    if not is_steady(n.node):
        for result in n.node.outputs:
            set_facts(result, replace(facts_of(result), shape=None))


def is_steady(node: ir.Node) -> bool:
    """Whether a legalized Loop's carries keep their shapes. If not, its body's shapes hold for the first trip alone."""
    return all(map(is_static, node.outputs[: len(node.inputs) - 2]))


def with_counted_trips(n: Call) -> list[Tensor] | None:
    """A Loop whose condition only counts, as `while i < 10` does, with that count in place of the condition."""
    body, initial = n.graph("body"), _initial(n)
    if makes_every_trip(n.node) or (trips := count_trips(n.node, current_builder().model)) is None:
        return None
    counter, going = map(Tensor, body.inputs[:2])

    def step(i: Tensor, carries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        _, *results = inline(body, [reshape(i, sizes(counter)), full(sizes(going), True, going.dtype), *carries])
        return results[: len(initial)], results[len(initial) :]

    finals, rows = loop(constant(trips), initial, step, [facts_of(carry) for carry in body.inputs[2:]])
    return [*finals, *rows]


def without_early_exit(n: Call) -> list[Tensor | None] | None:
    """A Loop that idles once its condition fails. Unlike one that stops, it leaves a tape of a known length."""
    body, initial, trips = n.graph("body"), _initial(n), trip_limit(n.node)
    if not trips or makes_every_trip(n.node) or any(map(is_used, n.node.outputs[len(initial) :])):
        return None
    counter, going = map(Tensor, body.inputs[:2])

    def step(i: Tensor, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def work() -> list[Tensor]:
            again, *results = inline(body, [reshape(i, sizes(counter)), *state])
            return [reshape(again, sizes(going)), *results[: len(initial)]]

        return if_else(state[0], work, lambda: state), []

    start = [reshape(_first_condition(n), sizes(going)), *initial]
    (_, *finals), _ = loop(constant(trips), start, step, [facts_of(carry) for carry in body.inputs[1:]])
    return [*finals]


def unrolled(n: Call) -> list[Tensor] | None:
    """The trips of a short Loop, one after another, so that each may have shapes of its own."""
    body, carries, trips = n.graph("body"), _initial(n), trip_limit(n.node)
    if not trips or trips > _MOST_UNROLLED or not makes_every_trip(n.node):
        return None
    (counter, going), rows = map(Tensor, body.inputs[:2]), []
    names = {value: name_of(value) for node in walk(body) for value in node.outputs if value.name}
    for trip in range(trips):
        # No copy keeps the bare name, or an option that names the value would reach one trip alone.
        for value, name in names.items():
            value.name = f"{name}/trip_{trip}"
        controls = constant(np.full(sizes(counter), trip)), constant(np.full(sizes(going), True))
        _, *results = inline(body, [*controls, *carries])
        carries = results[: len(carries)]
        rows.append([op.Unsqueeze(row, [0]) for row in results[len(carries) :]])
    return [*carries, *(op.Concat(*stack, axis=0) for stack in zip(*rows))]


def _initial(n: Call) -> list[Tensor]:
    return [Tensor(value) for value in n.node.inputs[2:] if value is not None]


def _first_condition(n: Call) -> Tensor:
    return constant(True) if (given := n.optional(1)) is None else given
