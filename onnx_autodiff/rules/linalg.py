"""Matrix products and determinants."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    as_matrix,
    count,
    dim,
    identity_matrix,
    rank_of,
    reshape,
    reshape_like,
    shape_of,
    swap_last_axes,
    transpose,
    vector,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import map_trips
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.primitives.contract import contract
from onnx_autodiff.rules.registry import Grads, gradient_rule


@gradient_rule("Gemm")
def gemm(n: Call, g: Tensor) -> Grads:
    a, b, c = *n.inputs[:2], n.optional(2)
    a_flipped, b_flipped, scaled = n.int("transA"), n.int("transB"), g * n.float("alpha")
    if a_flipped:
        da = op.Gemm(b, scaled, transA=b_flipped, transB=1)
        db = op.Gemm(scaled, a, transA=1, transB=1) if b_flipped else op.Gemm(a, scaled)
    else:
        da = op.Gemm(scaled, b) if b_flipped else contract(scaled, b, like=a, columns=True)
        db = contract(scaled, a, like=b) if b_flipped else contract(a, scaled, like=b)
    return da, db, None if c is None else sum_to(g, c) * n.float("beta")


@gradient_rule("MatMul")
def matmul(n: Call, g: Tensor) -> Grads:
    a, b = n.inputs
    if b.rank == 2:  # A weight: one large Gemm each, and no transposed copy of it.
        return reshape_like(op.Gemm(as_matrix(g), b, transB=1), a), contract(a, g, like=b)
    if (a.rank or 0) >= 2 and (b.rank or 0) >= 2:
        return _batched(a, b, g)
    # Either may be a vector. Give each the axis that it may lack, and `g` the axes that were then dropped.
    rows = reshape(a, 1, shape_of(a))
    columns = reshape(b, vector(shape_of(b), 1)[: op.Max(rank_of(b), 2)])
    present = (rank_of(a) > 1).cast(ir.DataType.INT64) + (rank_of(b) > 1).cast(ir.DataType.INT64)
    batch = shape_of(n.output)[: rank_of(n.output) - present]
    da, db = _batched(rows, columns, reshape(g, 1, batch, dim(rows, -2), dim(columns, -1)))
    return reshape_like(da, a), reshape_like(db, b)


def _batched(a: Tensor, b: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return sum_to(g @ swap_last_axes(b), a), sum_to(swap_last_axes(a) @ g, b)


@gradient_rule("Det")
def determinant(n: Call, g: Tensor) -> Tensor:
    """Each cofactor is the determinant with one row replaced by a unit vector. So a singular matrix is no exception."""
    (x,) = n.inputs
    batch, size = count(x, 0, -2), dim(x, -1)
    matrices, units = reshape(x, batch, 1, size, size), op.Unsqueeze(identity_matrix(size, size, x.dtype), [1])

    def cofactors_of_row(i: Tensor) -> list[Tensor]:
        return [op.Det(op.Where(op.Unsqueeze(op.Equal(arange(size), i), [1]), units, matrices))]

    (cofactors,) = map_trips(size, cofactors_of_row)
    return op.Unsqueeze(g, [-2, -1]) * reshape_like(transpose(reshape(cofactors, size, batch, size), [1, 0, 2]), x)
