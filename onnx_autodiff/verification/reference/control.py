"""Operators that run subgraphs. `run` runs a graph once on a list of arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.verification.reference.registry import Kernel, registrar
from onnx_autodiff.verification.values import Datum, as_float

Run = Callable[[ir.Graph, list[Datum]], list[Datum]]

CONTROL: dict[str, Kernel] = {}
control = registrar(CONTROL)


@control("If")
def branch(n: Attributes, run: Run, condition: Array) -> list[Datum]:
    return run(n.graph("then_branch" if condition.item() else "else_branch"), [])


@control("Loop")
def loop(n: Attributes, run: Run, limit: Array | None = None, go: Array | None = None, *state: Datum) -> list[Datum]:
    body, carried = n.graph("body"), list(state)
    go = np.array(True) if go is None else go
    rows: list[list[Array]] = []
    while go.item() and (limit is None or len(rows) < limit.item()):
        trip = np.full(facts_of(body.inputs[0]).static_shape or (), len(rows), np.int64)
        results = run(body, [trip, go, *carried])
        go, carried = results[0], results[1 : 1 + len(state)]
        rows.append(results[1 + len(state) :])
    return [*carried, *_stacked(rows, body.outputs[1 + len(state) :])]


@control("Scan")
def scan(n: Attributes, run: Run, *inputs: Array) -> list[Datum]:
    body, count = n.graph("body"), len(inputs) - n.int("num_scan_inputs")

    def layouts(side: str, many: int) -> list[tuple[int, int]]:
        backwards = n.ints(f"scan_{side}_directions", [0] * many)
        return list(zip(n.ints(f"scan_{side}_axes", [0] * many), (-1 if flag else 1 for flag in backwards)))

    carried, scanned = list(inputs[:count]), inputs[count:]
    scanned = tuple(np.moveaxis(x, axis, 0)[::way] for x, (axis, way) in zip(scanned, layouts("input", len(scanned))))
    rows: list[list[Array]] = []
    for index in range(len(scanned[0])):
        results = run(body, [*carried, *(x[index, ...] for x in scanned)])
        carried = results[:count]
        rows.append(results[count:])
    stacks = _stacked(rows, body.outputs[count:])
    return [
        *carried,
        *(np.moveaxis(y[::way], 0, axis) for y, (axis, way) in zip(stacks, layouts("output", len(stacks)))),
    ]


@control("SequenceMap")
def sequence_map(n: Attributes, run: Run, *inputs: Datum) -> list[Datum]:
    body = n.graph("body")
    rows = [run(body, [x[index] if isinstance(x, list) else x for x in inputs]) for index in range(len(inputs[0]))]
    return [[row[column] for row in rows] for column in range(len(body.outputs))]


def _stacked(rows: list[list[Array]], outputs: Sequence[ir.Value]) -> list[Array]:
    if rows:
        return [np.stack(column) for column in zip(*rows)]
    return [_no_rows(value) for value in outputs]


def _no_rows(value: ir.Value) -> Datum:
    facts = facts_of(value)
    sizes = [dim if isinstance(dim, int) else 0 for dim in facts.shape or ()]
    return as_float(np.zeros((0, *sizes), facts.dtype.numpy()))
