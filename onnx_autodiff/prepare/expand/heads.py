"""The steps that onnxruntime's attention operators share. Heads are laid out as (batch, head, position, channel)."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import count, dim, reshape, shape_of, transpose, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import END, Tensor, op


def split_heads(x: Tensor, heads: Tensor | int) -> Tensor:
    """From (batch, position, hidden)."""
    return transpose(reshape(x, dim(x, 0), dim(x, 1), heads, dim(x, 2) // heads), [0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    return reshape(transpose(x, [0, 2, 1, 3]), dim(x, 0), dim(x, 2), dim(x, 1) * dim(x, 3))


def as_heads(x: Tensor, head_size: Tensor) -> Tensor:
    """From (batch, position, hidden), or from heads. Which of the two need not be known."""
    if x.rank is not None:
        return x if x.rank == 4 else split_heads(x, dim(x, 2) // head_size)
    outer, inner = count(x, 1, -2), dim(x, -1) // head_size  # One of these is 1, and the other counts the heads.
    both = transpose(reshape(x, dim(x, 0), outer, dim(x, -2), inner, head_size), [0, 1, 3, 2, 4])
    return reshape(both, dim(x, 0), outer * inner, dim(x, -2), head_size)


def laid_out_like(heads: Tensor, x: Tensor) -> Tensor:
    """The inverse of `as_heads`."""
    if x.rank is not None:
        return heads if x.rank == 4 else merge_heads(heads)
    both = reshape(heads, dim(x, 0), count(x, 1, -2), dim(x, -1) // dim(heads, 3), shape_of(heads, 2))
    return reshape(transpose(both, [0, 1, 3, 2, 4]), shape_of(x))


def scaled_scores(n: Call, query: Tensor, key: Tensor) -> Tensor:
    scale = n.float("scale", 0.0) or (1 / op.Sqrt(dim(query, 3).cast(ir.DataType.FLOAT))).cast(query.dtype)
    return (query * scale) @ transpose(key, [0, 1, 3, 2])


def rotate(x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    """Rotate the first channels in pairs. `positions` is (batch or 1, position), and each table has a column a pair."""
    cos, sin = (op.Unsqueeze(op.Gather(table, positions), [1]) for table in (cosines, sines))
    pairs = dim(cosines, 1)
    if interleaved:
        a, b = (op.Slice(x, [first], pairs * 2, [3], [2]) for first in (0, 1))
    else:
        a, b = op.Slice(x, [0], pairs, [3]), op.Slice(x, pairs, pairs * 2, [3])
    axis = 4 if interleaved else 3
    turned = op.Concat(op.Unsqueeze(a * cos - b * sin, [axis]), op.Unsqueeze(a * sin + b * cos, [axis]), axis=axis)
    turned = reshape(turned, shape_of(x, 0, 3), pairs * 2)
    if turned.shape is not None and turned.shape == x.shape:
        return turned
    return reshape(op.Concat(turned, op.Slice(x, pairs * 2, vector(END), [3]), axis=3), shape_of(x))
