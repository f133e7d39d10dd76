"""Scan and SequenceMap as Loops, so that one kind of loop is differentiated."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import dim, flip, move_axis
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import inline, loop
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.registry import expansion
from onnx_autodiff.shapes.facts import Kind


@expansion("Scan")
def scan(n: Call) -> list[Tensor]:
    scanned_count, body = n.int("num_scan_inputs"), n.graph("body")
    states, scanned = n.inputs[:-scanned_count], n.inputs[-scanned_count:]

    def layout(side: str, count: int) -> list[tuple[int, int]]:
        axes, directions = (n.ints(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions"))
        if not len(axes) == len(directions) == count:
            raise Unsupported(f"it does not have one axis and one direction for each scan {side}")
        return list(zip(axes, directions))

    ordered = [
        move_axis(flip(x, axis) if is_reversed else x, axis, 0)
        for x, (axis, is_reversed) in zip(scanned, layout("input", scanned_count))
    ]

    def step(i: Tensor, carries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = inline(body, [*carries, *(op.Gather(x, i) for x in ordered)])
        return results[: len(states)], results[len(states) :]

    finals, stacks = loop(dim(ordered[0], 0), states, step)
    outputs = zip(stacks, layout("output", len(stacks)))
    return [*finals, *(move_axis(flip(y, 0) if is_reversed else y, 0, axis) for y, (axis, is_reversed) in outputs)]


@expansion("SequenceMap")
def sequence_map(n: Call) -> list[Tensor]:
    def step(i: Tensor, so_far: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        items = [op.SequenceAt(x, i) if x.facts.kind is Kind.SEQUENCE else x for x in n.inputs]
        return list(map(op.SequenceInsert, so_far, inline(n.graph("body"), items))), []

    results, _ = loop(op.SequenceLength(n.inputs[0]), [op.SequenceEmpty(dtype=y.dtype) for y in n.outputs], step)
    return results
