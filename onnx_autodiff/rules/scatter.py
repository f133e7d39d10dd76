"""Operators that write elements by index. Where several updates overwrite one element, the last one counts."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    count,
    dim,
    expand,
    flat,
    full,
    ones_vector,
    positions,
    product,
    rank_of,
    reshape,
    reshape_like,
    shape_of,
    vector,
    widened,
    zeros_like,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.rules.registry import Grads, gradient_rule


@gradient_rule("ScatterElements", wrt=[0, 2])
def scatter_elements(n: Call, g: Tensor) -> Grads:
    (data, indices, updates), axis = n.inputs, n.int("axis")
    if n.string("reduction") != "none":
        return _reduced(n, g, data, indices, updates, axis)
    survives = _is_last(shape_of(data), indices, axis)
    d_data = op.ScatterElements(g, indices, zeros_like(updates), axis=axis)
    return d_data, n.gate(_written(g, indices, axis), survives)


@gradient_rule("ScatterND", wrt=[0, 2])
def scatter_nd(n: Call, g: Tensor) -> Grads:
    data, indices, updates = n.inputs
    if n.string("reduction") == "add":
        return g, reshape_like(op.GatherND(g, indices), updates)
    indexed, rest = shape_of(data)[: dim(indices, -1)], shape_of(data)[dim(indices, -1) :]
    rows = op.GatherND(positions(indexed), indices)
    if n.string("reduction") == "none":
        survives = reshape(_is_last(product(indexed), flat(rows), 0), shape_of(rows), ones_vector(shape_of(rest)))
        d_updates = n.gate(op.GatherND(g, indices), survives)
        return op.ScatterND(g, indices, zeros_like(updates)), reshape_like(d_updates, updates)
    g, table = (reshape(t, product(indexed), product(rest)) for t in (g, data))
    written = reshape(updates, count(rows), product(rest))
    d_data, d_updates = _reduced(n, g, table, expand(reshape(rows, count(rows), 1), written), written, 0)
    return reshape_like(d_data, data), reshape_like(d_updates, updates)


@gradient_rule("TensorScatter", wrt=[0, 1])
def tensor_scatter(n: Call, g: Tensor) -> Grads:
    (cache, update), starts, axis = n.inputs[:2], n.optional(2), n.int("axis")
    steps = op.Unsqueeze(arange(dim(update, axis)), [0])
    written = (steps if starts is None else op.Unsqueeze(starts, [1]) + steps) % dim(cache, axis)
    trailing = rank_of(cache) - vector(axis) % rank_of(cache) - 1
    leading = ones_vector(rank_of(cache) - trailing - 2)
    indices = expand(reshape(written, dim(written, 0), leading, dim(written, 1), ones_vector(trailing)), update)
    return op.ScatterElements(g, indices, zeros_like(update), axis=axis), op.GatherElements(g, indices, axis=axis)


@gradient_rule("MaxUnpool", wrt=[0])
def max_unpool(n: Call, g: Tensor) -> Tensor:
    x, indices = n.inputs[0], flat(n.inputs[1])
    return reshape_like(n.gate(op.Gather(flat(g), indices), _is_last(count(n.output), indices, 0)), x)


def _written(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The elements that these indices write. OpenVINO fails silently unless the other axes have equal sizes."""
    others = [(t.shape[: axis % len(t.shape)], t.shape[axis:][1:]) if t.shape else None for t in (x, indices)]
    if others[0] is not None and others[0] == others[1]:
        return op.GatherElements(x, indices, axis=axis)
    axes, sizes = arange(rank_of(x)), shape_of(indices)
    missing = op.Where(axes == vector(axis) % rank_of(x), 0, shape_of(x) - sizes)
    padded = op.GatherElements(x, op.Pad(indices, vector(axes * 0, missing)), axis=axis)
    return op.Slice.outputs([x.facts.shaped(indices.shape)], padded, axes * 0, sizes)[0]


def _is_last(sizes: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Whether each update is the last one to write its element."""
    order = positions(shape_of(indices))
    writers = op.ScatterElements(full(sizes, 0, ir.DataType.INT64), indices, order, axis=axis)
    return op.Equal(_written(writers, indices, axis), order)


def _reduced(n: Call, g: Tensor, data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    def read(t: Tensor) -> Tensor:
        return _written(t, indices, axis)

    def combine(t: Tensor, others: Tensor, reduction: str = "add") -> Tensor:
        return op.ScatterElements(widened(t), indices, widened(others), axis=axis, reduction=reduction).cast(g.dtype)

    if n.string("reduction") == "add":
        return g, read(g)
    if n.string("reduction") == "mul":
        # As for ReduceProd: the product of the other factors, without dividing by a zero.
        is_zero = op.Equal(updates, 0)
        nonzero, zeros = op.Where(is_zero, 1, updates), is_zero.cast(g.dtype)
        others = read(g * combine(data, nonzero, "mul")) / nonzero
        other_zeros = read(combine(zeros_like(data), zeros)) - zeros
        other_zero = read(combine(zeros_like(data), updates * zeros)) - updates * zeros
        return combine(g, updates, "mul"), others * op.Where(
            other_zeros < 0.5, 1, op.Where(other_zeros < 1.5, other_zero, 0)
        )
    # Redone, not read from the output, for the reason that `Call.comparable` gives.
    old, new = widened(data), widened(updates)
    best = op.ScatterElements(old, indices, new, axis=axis, reduction=n.string("reduction"))
    kept, won = op.Equal(old, best), op.Equal(new, read(best))
    share = g / combine(kept.cast(g.dtype), won.cast(g.dtype))
    return n.gate(share, kept), n.gate(read(share), won)
