"""Depthwise convolutions as products with banded matrices, one for each channel.

Most of a band's products are with zero. On a narrow image they still take less time than onnxruntime's kernel.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import as_matrix, dim, plus, reshape, transpose
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.targets.onnxruntime.images.factors import Factor, marked
from onnx_autodiff.targets.onnxruntime.images.geometry import Form
from onnx_autodiff.targets.onnxruntime.images.layouts import CHANNELS_FIRST, laid_out, restored
from onnx_autodiff.targets.onnxruntime.images.patches import taps_along

# The work for each pixel grows with the width. The weight's gradient has no kernel to turn to, and so goes further.
_WIDEST, _WIDEST_FOR_WEIGHTS = 32, 128


class Depthwise(Form):
    def applies(self) -> bool:
        geometry, (rows, columns) = self.geometry, self.geometry.axes
        is_depthwise = geometry.group == geometry.channels == geometry.filters > 1
        return (
            is_depthwise and rows.size % rows.stride == 0 and columns.size <= _WIDEST_FOR_WEIGHTS and rows.dilation == 1
        )

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y = marked(self._result, {Factor.INPUT: laid_out(x, CHANNELS_FIRST), Factor.FILTERS: w}, self.geometry.axes)
        return restored(plus(y, None if bias is None else reshape(bias, dim(y, 0), 1, 1, 1)), CHANNELS_FIRST)

    def input_grad(self, g: Tensor, w: Tensor) -> Tensor:
        factors = {Factor.RESULT: laid_out(g, CHANNELS_FIRST), Factor.FILTERS: w}
        return restored(marked(self._input, factors, self.geometry.axes), CHANNELS_FIRST)

    def weight_grad(self, g: Tensor, x: Tensor) -> Tensor:
        factors = {Factor.RESULT: laid_out(g, CHANNELS_FIRST), Factor.INPUT: laid_out(x, CHANNELS_FIRST)}
        return marked(self._filters, factors, self.geometry.axes)

    def _result(self, x: Tensor, w: Tensor) -> Tensor:
        channels, (rows, columns) = self.geometry.channels, self.geometry.axes
        if columns.size > _WIDEST:
            return transpose(self.geometry.convolve(transpose(x, CHANNELS_FIRST), w), CHANNELS_FIRST)
        band = reshape(w, channels * rows.kernel, columns.kernel) @ as_matrix(self._columns(), 1)
        windows = _rows(x, taps_along(rows).T - rows.before, rows.size)
        y = windows @ reshape(band, channels, rows.kernel * columns.size, columns.count)
        return reshape(y, channels, dim(x, 1), rows.count, columns.count)

    def _input(self, g: Tensor, w: Tensor) -> Tensor:
        channels, (rows, columns) = self.geometry.channels, self.geometry.axes
        if columns.count > _WIDEST * columns.stride and self.geometry.is_reversible:
            return transpose(self.geometry.convolve_back(transpose(g, CHANNELS_FIRST), w), CHANNELS_FIRST)
        band = reshape(
            as_matrix(w, 1) @ self._taps(), channels, len(self._reach) * columns.count, rows.stride * columns.size
        )
        return reshape(self._sources(g) @ band, channels, dim(g, 1), rows.size, columns.size)

    def _filters(self, g: Tensor, x: Tensor) -> Tensor:
        (rows, columns), sources = self.geometry.axes, self._sources(g)
        blocks = reshape(x, self.geometry.channels, dim(sources, 1), rows.stride * columns.size)
        products = as_matrix(transpose(sources, [0, 2, 1]) @ blocks, 1)
        return reshape(op.Gemm(products, self._taps(), transB=1), self.geometry.weight_shape)

    @property
    def _reach(self) -> Array:
        """Each block of `stride` rows of the image is read by the result's rows at these offsets."""
        rows = self.geometry.rows
        return np.arange(math.ceil((rows.before - rows.kernel + 1) / rows.stride), (rows.before - 1) // rows.stride + 2)

    def _sources(self, g: Tensor) -> Tensor:
        rows = self.geometry.rows
        return _rows(g, np.add.outer(np.arange(rows.size // rows.stride), self._reach), rows.count)

    def _columns(self) -> Tensor:
        """[taps, columns of the image, columns of the result]: 1 where a tap joins the two."""
        columns = self.geometry.columns
        reads = constant(taps_along(columns)[:, None] - columns.before)
        return op.Equal(reads, np.arange(columns.size)[:, None]).cast(ir.DataType.FLOAT)

    def _taps(self) -> Tensor:
        """[taps, elements of a backward band]: 1 where the band holds that tap."""
        rows = self.geometry.rows
        tap_rows = np.add.outer(rows.before - self._reach * rows.stride, np.arange(rows.stride))
        down = np.equal.outer(np.arange(rows.kernel), tap_rows)[:, None, :, None, :, None].astype(np.float32)
        return as_matrix(op.Unsqueeze(transpose(self._columns(), [0, 2, 1]), [0, 2, 4]) * down, 2)


def _rows(image: Tensor, wanted: Array, height: int) -> Tensor:
    """[channels, examples * groups, rows * columns], for groups of rows that may lie outside the image."""
    before, after = max(-int(wanted.min()), 0), max(int(wanted.max()) + 1 - height, 0)
    padded = op.Pad(image, [0, 0, before, 0, 0, 0, after, 0]) if before or after else image
    rows = op.Gather(padded, wanted + before, axis=2)
    return reshape(rows, dim(image, 0), dim(image, 1) * len(wanted), dim(image, 3) * wanted.shape[1])
