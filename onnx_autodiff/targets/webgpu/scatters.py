"""Adding at indices without a scatter.

JSEP has no ScatterElements, and ScatterND would lose updates wherever the model ran on several threads of a CPU.
Comparing each index with each position costs more, so a large sum is still left to ScatterElements.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    along,
    arange,
    count,
    dim,
    expand,
    flat,
    product,
    reshape,
    scalar,
    vector,
    widened,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import if_else
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.scopes import producer_of

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32

_MOST_COMPARED = 1 << 25  # As floats they fill 128 MiB, the largest buffer that every adapter must bind.
_LARGE_TABLE = 2048  # Rows
_STAYS = "onnx_autodiff.webgpu.stays"


def scatter_densely(n: Call) -> Tensor | None:
    """ScatterElements that adds."""
    (data, indices, updates), axis = n.inputs, n.int("axis")
    if n.string("reduction") != "add" or _STAYS in n.node.meta or not data.rank or not data.facts.is_float:
        return None
    axis %= data.rank
    size, written = dim(data, axis), dim(indices, axis)
    places = _places(indices, size)

    def compared() -> Tensor:
        if written.numbers == [1]:
            return data + op.Where(places == along(arange(size), axis, data), updates, 0)
        targets = along(arange(size), axis + 1, op.Unsqueeze(data, [axis]))
        shares = op.Where(op.Unsqueeze(places, [axis + 1]) == targets, op.Unsqueeze(updates, [axis + 1]), 0)
        return data + op.ReduceSum(shares, [axis], keepdims=0)

    # ONNX lets the indices be smaller than the data along the other axes too.
    others = [other for other in range(data.rank) if other != axis]
    spans_all = all(indices.shape and indices.shape[i] == (data.shape or ())[i] for i in others)
    if spans_all and written.numbers == [1]:
        return compared()
    cost = count(data) * written
    if not spans_all:
        cost = op.Where(count(indices) * size == cost, cost, _MOST_COMPARED + 1)
    return _if_affordable(cost, compared, data, places, updates, axis)


def add_rows_by_product(n: Call) -> Tensor | None:
    """ScatterAdd, the gradient of a Gather."""
    (updates, indices, sizes), axis = n.inputs, n.int("axis")
    if indices.rank == 0 or not n.output.rank:
        return None
    axis %= n.output.rank
    outer, size, inner = product(sizes[:axis]), sizes[axis : axis + 1], product(sizes[axis + 1 :])
    places, rows = flat(_places(indices, size)), reshape(widened(updates), outer, count(indices), inner)
    if size.numbers is None or size.numbers[0] < _LARGE_TABLE:
        return reshape(_sums(rows, places, size), sizes).cast(updates.dtype)
    slots = _slots(places, size.numbers[0])
    sums = _sums(rows, op.Gather(slots, places), count(places) + 1).cast(updates.dtype)
    return op.Gather(reshape(sums, sizes[:axis], count(places) + 1, sizes[axis + 1 :]), slots, axis=axis)


def _places(indices: Tensor, size: Tensor) -> Tensor:
    """The indices, none of them negative. Gather alone takes int64 on the device, so it is also their way to int32."""
    return op.Gather(arange(size), indices)


def _sums(rows: Tensor, places: Tensor, size: Tensor) -> Tensor:
    """[outer, size, inner], from rows of [outer, places, inner]."""

    def multiplied() -> Tensor:
        chosen = (op.Unsqueeze(arange(size), [1]) == places).cast(rows.dtype)
        # The zeros of the matrix must not meet an infinity, which a later mask may still discard.
        is_finite = op.Abs(rows) < math.inf
        is_spoiled = chosen @ (~is_finite).cast(rows.dtype) > 0
        return op.Where(is_spoiled, math.nan, chosen @ op.Where(is_finite, rows, 0))

    zeros = op.Expand(constant(0, rows.dtype), vector(dim(rows, 0), size, dim(rows, 2)))
    return _if_affordable(size * count(places), multiplied, zeros, expand(along(places, 1, rows), rows), rows, 1)


def _if_affordable(
    cost: Tensor, dense: Callable[[], Tensor], data: Tensor, places: Tensor, updates: Tensor, axis: int
) -> Tensor:
    def scattered() -> list[Tensor]:
        total = op.ScatterElements(data, narrow, updates, axis=axis, reduction="add")
        producer_of(total.value).meta[_STAYS] = True
        return [total]

    narrow = places.cast(INT32)
    return if_else(scalar(cost) <= _MOST_COMPARED, lambda: [dense()], scattered, [data.facts.without_content()])[0]


def _slots(places: Tensor, size: int) -> Tensor:
    """For each row of a table, 0 if no place names it, and otherwise its number among those that are named.

    The table is laid out as a square, so that a place is compared with its two sides and not with its area.
    """
    side = math.isqrt(size - 1) + 1
    row, steps = op.Unsqueeze(op.Div(places, side), [1]), arange(vector(side))
    column = op.Unsqueeze(places, [1]) - row * side
    is_named = (op.Gemm((row == steps).cast(FLOAT), (column == steps).cast(FLOAT), transA=1) > 0).cast(FLOAT)
    numbers = op.CumSum(is_named, 1) + op.CumSum(op.ReduceSum(is_named, [1]), 0, exclusive=1)
    return flat(numbers * is_named)[:size].cast(places.dtype)
