"""Scatters that combine their updates, in opsets whose scatters can only overwrite."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, count, dim, flat, positions, reshape_like, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.targets.opsets.registry import before

_COMBINATIONS = {"add": op.Add, "mul": op.Mul, "max": op.Max, "min": op.Min}
_MOST_ROUNDS = 40


@before(18, "ScatterElements", "ScatterND")
def extreme_by_sorting(n: Call) -> Tensor | None:
    return combined_by_sorting(n) if n.string("reduction") in ("max", "min") else None


@before(16, "ScatterElements", "ScatterND")
def combined_by_sorting(n: Call) -> Tensor | None:
    """Sorted by their places, the updates of one place form a run. Each round doubles the reach of a scan over it.

    A cumulative sum would be shorter, but would spread one update's NaN or rounding error to all later places.
    """
    if n.string("reduction") == "none":
        return None
    (data, indices, updates), combine = n.inputs, _COMBINATIONS[n.string("reduction")]
    if n.node.op_type == "ScatterND":
        where, longest_run = op.GatherND(positions(shape_of(data)), indices), count(indices, 0, -1)
    else:
        where = op.GatherElements(positions(shape_of(data)), indices, axis=n.int("axis"))
        longest_run = dim(indices, n.int("axis"))
    places, order = op.TopK.outputs(2, flat(where), count(updates), largest=0)

    def reach_further(_: Tensor, carries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        totals, reach = carries
        earlier = arange(count(updates)) - reach
        is_in_run = (earlier >= 0) & (op.Gather(places, earlier) == places)
        return [op.Where(is_in_run, combine(totals, op.Gather(totals, earlier)), totals), reach * 2], []

    rounds = op.ReduceSum((constant([2**k for k in range(_MOST_ROUNDS)]) < longest_run).cast(ir.DataType.INT64))
    rounds = op.Min(rounds, count(updates))
    (totals, _), _ = loop(rounds, [op.Gather(flat(updates), order), constant(1)], reach_further)
    # The last of each run holds its total. The others go to a spare place.
    targets = op.Where(places == vector(places[1:], -1), count(data), places)
    padded = op.Concat(flat(data), [0], axis=0)
    return reshape_like(op.ScatterElements(padded, targets, combine(op.Gather(padded, places), totals))[:-1], data)
