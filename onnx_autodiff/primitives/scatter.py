"""The transposes of Gather and Slice, and of any other operator that only moves elements."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    along,
    count,
    expand,
    flat,
    full,
    positions,
    product,
    reshape,
    same_shape,
    shape_of,
    vector,
    widened,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import END, Tensor, constant, op
from onnx_autodiff.primitives.registry import guarded_lowering, lowering, primitive

INT64 = ir.DataType.INT64


def scatter_add(updates: Tensor, indices: Tensor, *, like: Tensor, axis: int) -> Tensor:
    """The transpose of `Gather(like, indices, axis)`."""
    return primitive("ScatterAdd", updates, indices, like=like, axis=axis)


def unslice(g: Tensor, starts: Tensor, ends: Tensor, axes: Tensor, steps: Tensor, *, like: Tensor) -> Tensor:
    """The transpose of `Slice(like, starts, ends, axes, steps)`."""
    return primitive("Unslice", g, *(bound.cast(INT64) for bound in (starts, ends, axes, steps)), like=like)


def route_back(g: Tensor, like: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """The transpose of `move(like)`, found by letting it move the elements' positions instead."""
    return add_at_positions(g, move(positions(shape_of(like))), shape_of(like))


def add_at_positions(g: Tensor, where: Tensor, sizes: Tensor) -> Tensor:
    """A tensor of these sizes that holds the sum of `g` at each row-major position."""
    return reshape(add_elements(product(sizes), flat(where), flat(g), axis=0), sizes)


def add_elements(sizes: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    """The transpose of GatherElements.

    Never ScatterND: on two threads, onnxruntime's loses updates to repeated indices.
    """
    # onnxruntime cannot add half-precision floats here, and long sums of them would stall anyway.
    wide = widened(updates)
    total = op.ScatterElements(full(sizes, 0, wide.dtype), indices, wide, axis=axis, reduction="add")
    return total.cast(updates.dtype)


@lowering("ScatterAdd")
def _in_three_axes(n: Call) -> Tensor:
    updates, indices, sizes = n.inputs
    before, size, after = _around(sizes, n.int("axis"))
    rows = reshape(updates, product(before), count(indices), product(after))
    return reshape(add_rows(vector(product(before), size, product(after)), indices, rows, 1), sizes)


@guarded_lowering("ScatterAdd")
def _one_row(n: Call) -> Tensor | None:
    updates, indices, sizes = n.inputs
    if indices.rank != 0:
        return None
    axis = n.int("axis")
    size = op.Gather(sizes, [axis])
    if size.numbers == [1]:
        return op.Unsqueeze(updates, [axis])
    index = reshape(indices.cast(INT64), 1) % size
    return op.Pad(op.Unsqueeze(updates, [axis]), vector(index, size - index - 1), None, [axis])


@guarded_lowering("ScatterAdd")
def _in_place(n: Call) -> Tensor | None:
    """A Reshape at the end would copy the whole embedding table."""
    updates, indices, sizes = n.inputs
    if n.output.rank is None:
        return None
    before, _, after = _around(sizes, n.int("axis"))
    return add_rows(sizes, indices, reshape(updates, before, count(indices), after), n.int("axis"))


def add_rows(sizes: Tensor, indices: Tensor, rows: Tensor, axis: int) -> Tensor:
    return add_elements(sizes, expand(along(indices, axis, rows), rows), rows, axis=axis)


def _around(sizes: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    return sizes[:axis], op.Gather(sizes, [axis]), constant([]) if axis == -1 else sizes[axis + 1 :]


@lowering("Unslice")
def _by_positions(n: Call) -> Tensor:
    g, *bounds, sizes = n.inputs
    return add_at_positions(g, op.Slice(positions(sizes), *bounds), sizes)


@guarded_lowering("Unslice")
def _by_flipping_back(n: Call) -> Tensor | None:
    g, starts, ends, axes, steps, _ = n.inputs
    is_flip = starts.numbers == steps.numbers == [-1] and ends.numbers == [-END]
    return op.Slice(g, starts, ends, axes, steps) if is_flip else None


@guarded_lowering("Unslice")
def _by_padding(n: Call) -> Tensor | None:
    g, starts, _, axes, steps, sizes = n.inputs
    if steps.numbers is None or set(steps.numbers) != {1}:
        return None
    if same_shape(g, n.output):
        return g
    whole = op.Gather(sizes, axes)
    before = op.Min(op.Max(op.Where(starts < 0, starts + whole, starts), 0), whole)
    return op.Pad(g, vector(before, whole - before - op.Gather(shape_of(g), axes)), None, axes)
