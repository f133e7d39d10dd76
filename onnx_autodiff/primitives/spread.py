"""The transpose of a filter along one axis, which is what pools and Resize are made of."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import dim, product, reshape, scalar, shape_of, transpose, vector
from onnx_autodiff.emit.control import if_else
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.scatter import add_elements, add_rows

_LONGEST_DENSE_AXIS = 512  # Up to here a matrix product beats a scatter, though most of the matrix is zero.


def spread(g: Tensor, taps: Tensor, weights: Tensor, *, axis: Tensor, size: Tensor, is_finite: bool) -> Tensor:
    """The transpose of `y[j] = sum(weights[j] * x[taps[j]])` along `axis`, where `x` has this size.

    Unless `g` is finite, the zeros of a matrix would carry a NaN to elements that no tap reads.
    """
    before, after, length = shape_of(g)[:axis], shape_of(g)[axis + 1 :], dim(taps, 0)
    outer, inner, weights = product(before), product(after), weights.cast(g.dtype)

    def by_matrix() -> list[Tensor]:
        matrix = add_elements(vector(length, size), taps, weights, axis=1)
        if inner.numbers == [1]:
            return [reshape(reshape(g, outer, length) @ matrix, outer, size, 1)]
        return [transpose(matrix, [1, 0]) @ reshape(g, outer, length, inner)]

    def by_scatter() -> list[Tensor]:
        shares = reshape(g, outer, length, 1, inner) * op.Unsqueeze(weights, [2])
        rows = reshape(shares, outer, length * dim(taps, 1), inner)
        return [add_rows(vector(outer, size, inner), taps, rows, 1)]

    is_short = scalar(op.Max(size, length) <= _LONGEST_DENSE_AXIS)
    (total,) = if_else(is_short, by_matrix, by_scatter) if is_finite else by_scatter()
    return reshape(total, before, size, after)
