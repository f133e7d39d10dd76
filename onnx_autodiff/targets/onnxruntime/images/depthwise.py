"""Depthwise convolutions as products with banded matrices, one for each channel.

Most of a band's products are with zero. On a narrow image they still take less time than onnxruntime's kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import as_matrix, count, dim, plus, reshape, transpose
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.targets.onnxruntime.images.factors import Factor, marked
from onnx_autodiff.targets.onnxruntime.images.geometry import Axis, Form
from onnx_autodiff.targets.onnxruntime.images.layouts import CHANNELS_FIRST, laid_out, restored
from onnx_autodiff.targets.onnxruntime.images.patches import taps_along

# The work for each pixel grows with the width. The gradients have no fast kernel to turn to, and so go further.
_WIDEST, _WIDEST_STRIP = 32, 128
_STRIPS = range(_WIDEST, 8, -1)  # The widths to try


class Depthwise(Form):
    def applies(self) -> bool:
        geometry, rows = self.geometry, self.geometry.rows
        is_depthwise = geometry.group == geometry.channels == geometry.filters > 1
        is_regular = rows.size % rows.stride == 0 and rows.dilation == 1
        return is_depthwise and is_regular and self._strip.size <= _WIDEST_STRIP

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y = marked(self._result, {Factor.INPUT: laid_out(x, CHANNELS_FIRST), Factor.FILTERS: w}, self.geometry)
        return restored(plus(y, None if bias is None else reshape(bias, dim(y, 0), 1, 1, 1)), CHANNELS_FIRST)

    def input_grad(self, g: Tensor, w: Tensor) -> Tensor:
        factors = {Factor.RESULT: laid_out(g, CHANNELS_FIRST), Factor.FILTERS: w}
        return restored(marked(self._input, factors, self.geometry), CHANNELS_FIRST)

    def weight_grad(self, g: Tensor, x: Tensor) -> Tensor:
        factors = {Factor.RESULT: laid_out(g, CHANNELS_FIRST), Factor.INPUT: laid_out(x, CHANNELS_FIRST)}
        return marked(self._filters, factors, self.geometry)

    def _result(self, x: Tensor, w: Tensor) -> Tensor:
        channels, (rows, columns) = self.geometry.channels, self.geometry.axes
        if columns.size > _WIDEST:
            return transpose(self.geometry.convolve(transpose(x, CHANNELS_FIRST), w), CHANNELS_FIRST)
        band = reshape(w, channels * rows.kernel, columns.kernel) @ as_matrix(_joins(columns), 1)
        windows = _rows(x, taps_along(rows).T - rows.before, rows.size, [(0, columns.size)], columns.size)
        y = windows @ reshape(band, channels, rows.kernel * columns.size, columns.count)
        return reshape(y, channels, dim(x, 1), rows.count, columns.count)

    def _input(self, g: Tensor, w: Tensor) -> Tensor:
        channels, (rows, columns), strip = self.geometry.channels, self.geometry.axes, self._strip
        band = as_matrix(w, 1) @ as_matrix(self._taps(), 2)
        patches = self._sources(g) @ reshape(band, channels, len(_reach(rows)) * strip.count, rows.stride * strip.size)
        image = self._regrouped(patches, columns.size // strip.size, rows.stride)
        return reshape(image, channels, dim(g, 1), rows.size, columns.size)

    def _filters(self, g: Tensor, x: Tensor) -> Tensor:
        (rows, columns), sources, strip = self.geometry.axes, self._sources(g), self._strip
        patches = self._regrouped(x, rows.stride, columns.size // strip.size)
        patches = reshape(patches, self.geometry.channels, dim(sources, 1), rows.stride * strip.size)
        if rows.stride == 1:  # onnxruntime transposes slowly, so it gets the smaller factor for that.
            products, taps = transpose(patches, [0, 2, 1]) @ sources, transpose(self._taps(), [0, 1, 4, 5, 2, 3])
        else:
            products, taps = transpose(sources, [0, 2, 1]) @ patches, self._taps()
        return reshape(op.Gemm(as_matrix(products, 1), as_matrix(taps, 2), transB=1), self.geometry.weight_shape)

    def _regrouped(self, x: Tensor, first: int, second: int) -> Tensor:
        """Swap two axes of these sizes, which lie just before the columns of a strip."""
        if 1 in (first, second):
            return x
        size = self._strip.size
        return transpose(reshape(x, count(x) // (first * second * size), first, second, size), [0, 2, 1, 3])

    @property
    def _strip(self) -> Axis:
        """The gradients take a wide image in strips. Each is an image of its own, with the results that read it."""
        columns = self.geometry.columns
        widths = [size for size in _STRIPS if columns.size % size == size % columns.stride == 0]
        if columns.size <= _WIDEST or not widths or columns.dilation > 1 or columns.kernel < columns.stride:
            return columns
        reach, step = _reach(columns), columns.stride
        results = widths[0] // step + len(reach) - 1
        return replace(columns, size=widths[0], count=results, before=columns.before - int(reach[0]) * step)

    def _sources(self, g: Tensor) -> Tensor:
        """For each strip of each `stride` rows of the image, the results that read it."""
        (rows, columns), strip = self.geometry.axes, self._strip
        starts = [(x + columns.before - strip.before) // columns.stride for x in range(0, columns.size, strip.size)]
        wanted = np.add.outer(np.arange(rows.size // rows.stride), _reach(rows))
        return _rows(g, wanted, rows.count, [(start, start + strip.count) for start in starts], columns.count)

    def _taps(self) -> Tensor:
        """By the row and column of a tap, of a result and of the image: 1 where the tap joins the two."""
        rows = self.geometry.rows
        tap_rows = np.add.outer(rows.before - _reach(rows) * rows.stride, np.arange(rows.stride))
        down = np.equal.outer(np.arange(rows.kernel), tap_rows)[:, None, :, None, :, None].astype(np.float32)
        return op.Mul(op.Unsqueeze(transpose(_joins(self._strip), [0, 2, 1]), [0, 2, 4]), down)


def _reach(axis: Axis) -> Array:
    """Each `stride` places of the image are read by the results at these offsets."""
    return np.arange(math.ceil((axis.before - axis.kernel + 1) / axis.stride), (axis.before - 1) // axis.stride + 2)


def _joins(columns: Axis) -> Tensor:
    """[taps, columns of the image, columns of the result]: 1 where a tap joins the two."""
    reads = constant(taps_along(columns)[:, None] - columns.before)
    return op.Equal(reads, np.arange(columns.size)[:, None]).cast(ir.DataType.FLOAT)


def _rows(image: Tensor, wanted: Array, height: int, strips: Sequence[tuple[int, int]], width: int) -> Tensor:
    """[channels, examples * groups * strips, rows * columns], for groups of rows. Any may lie outside the image."""
    top, left = max(-int(wanted.min()), 0), max(-strips[0][0], 0)
    pads = [0, 0, top, left, 0, 0, max(int(wanted.max()) + 1 - height, 0), max(strips[-1][1] - width, 0)]
    padded = op.Pad(image, pads) if any(pads) else image
    if len(strips) > 1:  # They come to lie below each other.
        padded = op.Concat(*(op.Slice(padded, [left + start], [left + end], [3]) for start, end in strips), axis=2)
    places = wanted[:, None] + top + np.arange(len(strips))[:, None] * (top + height + pads[6])
    rows, size = op.Gather(padded, places, axis=2), strips[0][1] - strips[0][0]
    return reshape(rows, dim(image, 0), dim(image, 1) * (len(wanted) * len(strips)), size * wanted.shape[1])
