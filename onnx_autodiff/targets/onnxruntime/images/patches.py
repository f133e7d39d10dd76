"""Any convolution as a product with a matrix of its windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx_autodiff.emit.arrays import arange, as_matrix, dim, reshape, transpose
from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.targets.onnxruntime.images.factors import Factor, marked
from onnx_autodiff.targets.onnxruntime.images.geometry import Axis, Form
from onnx_autodiff.targets.onnxruntime.images.layouts import CHANNELS_LAST, PLAIN, held, laid_out, restored

_FEW = 4
_MANY_PIXELS = 4  # For each filter


class Patches(Form):
    """With the channels last, each tap of each window is one contiguous row."""

    def applies(self) -> bool:
        return self.geometry.group == 1

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor | None:
        rows, columns = self.geometry.axes
        # Conv makes a product for each example, which is narrow if the image is small.
        if held(x)[1] != CHANNELS_LAST and rows.count * columns.count * _MANY_PIXELS > self.geometry.filters:
            return None
        y = op.Gemm(
            self._patches(laid_out(x, CHANNELS_LAST)), as_matrix(transpose(w, CHANNELS_LAST), 1), bias, transB=1
        )
        return restored(reshape(y, dim(held(x)[0], 0), rows.count, columns.count, self.geometry.filters), CHANNELS_LAST)

    def input_grad(self, g: Tensor, w: Tensor) -> Tensor | None:
        return self.geometry.convolve_back(g, w) if self.geometry.is_reversible else None

    def weight_grad(self, g: Tensor, x: Tensor) -> Tensor:
        rows, columns = self.geometry.axes
        if held(g)[1] == held(x)[1] == PLAIN and rows.count * columns.count >= _MANY_PIXELS * self.geometry.filters:
            return marked(self._filters, {Factor.RESULT: g, Factor.INPUT: x}, self.geometry)
        return self._filters(g, x)

    def _filters(self, g: Tensor, x: Tensor) -> Tensor:
        (rows, columns), (filters, channels, height, width) = self.geometry.axes, self.geometry.weight_shape
        x, pixels = laid_out(x, CHANNELS_LAST), rows.count * columns.count
        # Where windows overlap, the forward pass's matrix is larger than the image, and so is gathered again.
        overlap = any(axis.kernel > axis.stride for axis in self.geometry.axes)
        patches = self._patches(after(x, held(g)[0]) if overlap else x)
        if held(g)[1] == PLAIN and pixels >= _MANY_PIXELS * filters:  # A product for each example spares a Transpose.
            each = reshape(g, dim(x, 0), filters, pixels) @ reshape(patches, dim(x, 0), pixels, dim(patches, 1))
            product = op.ReduceSum(each, [0])
        else:
            product = op.Gemm(as_matrix(laid_out(g, CHANNELS_LAST)), patches, transA=1)
        return transpose(reshape(product, filters, height, width, channels), [0, 3, 1, 2])

    def _patches(self, image: Tensor) -> Tensor:
        """[windows, taps * channels]"""
        return as_matrix(gather_windows(image, self.geometry.axes, taps_first=False), 3)


class FewChannels(Form):
    """A row of three channels is too short to gather. A convolution by the identity shifts the columns instead."""

    def applies(self) -> bool:
        columns = self.geometry.columns
        is_covered = replace(columns, count=columns.count + 1).after > columns.after
        return self.geometry.group == 1 and self.geometry.channels <= _FEW and is_covered

    def weight_grad(self, g: Tensor, x: Tensor) -> Tensor:
        factors = {Factor.RESULT: laid_out(g, PLAIN), Factor.INPUT: laid_out(x, PLAIN)}
        return marked(self._filters, factors, self.geometry)

    def _filters(self, g: Tensor, x: Tensor) -> Tensor:
        (rows, columns), (filters, channels, height, width) = self.geometry.axes, self.geometry.weight_shape
        shifted = op.Conv(
            x,
            np.eye(channels * width, dtype=np.float32).reshape(-1, channels, 1, width),
            strides=[1, columns.stride],
            dilations=[1, columns.dilation],
            pads=[rows.before, columns.before, rows.after, columns.after],
        )
        pixels = rows.count * columns.count

        def of_rows(taps: Array) -> Tensor:
            patches = reshape(op.Gather(shifted, taps, axis=2), dim(x, 0), channels * width * len(taps), pixels)
            products = reshape(g, dim(x, 0), filters, pixels) @ transpose(patches, [0, 2, 1])
            return reshape(op.ReduceSum(products, [0]), filters, channels, width, len(taps))

        # A few rows of taps at a time, so that their windows take no more memory than `g` does.
        parts = np.array_split(taps_along(rows), min(math.ceil(channels * width * height / filters), height))
        return transpose(op.Concat(*map(of_rows, parts), axis=3), [0, 1, 3, 2])


def taps_along(axis: Axis) -> Array:
    """[taps, windows]: where each tap lies in the padded image."""
    return np.add.outer(np.arange(axis.kernel) * axis.dilation, np.arange(axis.count) * axis.stride)


def gather_windows(image: Tensor, axes: Sequence[Axis], *, taps_first: bool) -> Tensor:
    """From channels last: [examples, windows, windows, taps, taps, channels], or with the two axes of taps first."""
    rows, columns = axes
    pads = [0, rows.before, columns.before, 0, 0, rows.after, columns.after, 0]
    height, width = (axis.before + axis.size + axis.after for axis in axes)
    order = (0, 1, 2, 3, 4) if taps_first else (2, 3, 4, 0, 1)
    down, across = taps_along(rows)[:, None, None, :, None] * width, taps_along(columns)[None, :, None, None, :]
    examples = op.Unsqueeze(arange(dim(image, 0)) * (height * width), [a for a in range(5) if order[a] != 2])
    places = constant(down.transpose(order)) + across.transpose(order) + examples
    return op.Gather(as_matrix(op.Pad(image, pads) if any(pads) else image), places)
