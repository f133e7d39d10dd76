"""Convolutions and pools in any number of dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.reference.registry import kernel


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis of an image."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    stops: int

    def positions(self) -> Array:
        """Where in the unpadded image each tap of each stop lies."""
        return np.arange(self.stops)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before


def sliding_axes(n: Attributes, sizes: Sequence[int], window: Sequence[int]) -> Iterator[Axis]:
    for size, (taps, stride, dilation, before, after) in zip(sizes, _settings(n, window)):
        span = (taps - 1) * dilation + 1
        if n.string("auto_pad", "NOTSET").startswith("SAME"):
            reach = (
                taps if n.node.op_type.endswith("Pool") else span
            )  # onnxruntime pads a pool as if it were not dilated.
            before, after = _share(n, max(0, (math.ceil(size / stride) - 1) * stride + reach - size))
        room = (size + before + after - span) / stride
        stops = (math.ceil(room) if n.int("ceil_mode", 0) else int(room)) + 1
        if n.int("ceil_mode", 0) and (stops - 1) * stride >= size + before:
            stops -= 1  # No window starts in the padding at the end.
        yield Axis(size, taps, stride, dilation, before, after, stops)


def _transposed_axes(n: Attributes, counts: Sequence[int], window: Sequence[int]) -> Iterator[Axis]:
    extras = n.ints("output_padding", [0] * len(window))
    wanted = n.ints("output_shape", [])[-len(window) :]
    for index, (taps, stride, dilation, before, after) in enumerate(_settings(n, window)):
        full = (counts[index] - 1) * stride + (taps - 1) * dilation + 1 + extras[index]
        if wanted:
            size = wanted[index]
            before, after = _share(n, max(0, full - size))
        else:
            if n.string("auto_pad", "NOTSET").startswith("SAME"):
                before, after = _share(n, max(0, full - counts[index] * stride))
            size = full - before - after
        yield Axis(size, taps, stride, dilation, before, after, counts[index])


def _settings(n: Attributes, window: Sequence[int]) -> Iterator[tuple[int, int, int, int, int]]:
    rank = len(window)
    pads = n.ints("pads", [0] * 2 * rank)
    return zip(window, n.ints("strides", [1] * rank), n.ints("dilations", [1] * rank), pads[:rank], pads[rank:])


def _share(n: Attributes, padding: int) -> tuple[int, int]:
    before = padding // 2 if n.string("auto_pad", "NOTSET") == "SAME_UPPER" else padding - padding // 2
    return before, padding - before


def each_tap(axes: Sequence[Axis]) -> Iterator[tuple[Any, Any, Any]]:
    """For each tap: its index in the kernel, the stops at which it lies in the image, and the pixels there."""

    def along(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
        for tap, pixels in enumerate(axis.positions().T):
            if (inside := np.flatnonzero((pixels >= 0) & (pixels < axis.size))).size:
                first, last = inside[[0, -1]]
                yield tap, slice(first, last + 1), slice(pixels[first], pixels[last] + 1, axis.stride)

    for parts in itertools.product(*map(along, axes)):
        tap, stops, pixels = ((..., *index) for index in zip(*parts))
        yield tap, stops, pixels


def _mix(matrices: Array, x: Array) -> Any:
    """Multiply the channels of each group of `x` by that group's matrix."""
    groups, rows, columns = matrices.shape
    if rows == columns == 1:
        return x * matrices.reshape(groups, *[1] * (x.ndim - 2))
    grouped = np.ascontiguousarray(x).reshape(len(x), groups, columns, math.prod(x.shape[2:]))
    return (np.ascontiguousarray(matrices) @ grouped).reshape(len(x), groups * rows, *x.shape[2:])


def _biased(shape: Sequence[int], bias: Array | None) -> Array:
    return np.zeros(shape) if bias is None else np.full(shape, bias.reshape(-1, *[1] * (len(shape) - 2)))


@kernel("Conv")
def conv(n: Attributes, x: Array, w: Array, bias: Array | None = None) -> Array:
    axes = list(sliding_axes(n, x.shape[2:], w.shape[2:]))
    y = _biased((len(x), len(w), *(axis.stops for axis in axes)), bias)
    grouped = w.reshape(n.int("group", 1), -1, *w.shape[1:])
    for tap, stops, pixels in each_tap(axes):
        y[stops] += _mix(grouped[tap], x[pixels])
    return y


@kernel("ConvTranspose")
def conv_transpose(n: Attributes, x: Array, w: Array, bias: Array | None = None) -> Array:
    axes = list(_transposed_axes(n, x.shape[2:], w.shape[2:]))
    y = _biased((len(x), w.shape[1] * n.int("group", 1), *(axis.size for axis in axes)), bias)
    grouped = w.reshape(n.int("group", 1), -1, *w.shape[1:]).swapaxes(1, 2)
    for tap, stops, pixels in each_tap(axes):
        y[pixels] += _mix(grouped[tap], x[stops])
    return y


def _pool(n: Attributes, x: Array, *, average: bool) -> Array:
    """Sum one axis after another, which stays cheap even for a window far larger than the image."""
    for index, axis in enumerate(sliding_axes(n, x.shape[2:], n.ints("kernel_shape")), start=2):
        rows = np.moveaxis(x, index, -1)
        sums = np.zeros((*rows.shape[:-1], axis.stops))
        for _, stops, pixels in each_tap([axis]):
            sums[stops] += rows[pixels]
        if average:
            low, high = (-axis.before, axis.size + axis.after) if n.int("count_include_pad", 0) else (0, axis.size)
            sums /= np.maximum(1, ((axis.positions() >= low) & (axis.positions() < high)).sum(1))
        x = np.moveaxis(sums, -1, index)
    return x


@kernel("AveragePool")
def average_pool(n: Attributes, x: Array) -> Array:
    return _pool(n, x, average=True)


@kernel("LpPool")
def lp_pool(n: Attributes, x: Array) -> Any:
    return _pool(n, np.abs(x) ** n.int("p"), average=False) ** (1 / n.int("p"))


@kernel("GlobalAveragePool")
def global_average_pool(n: Attributes, x: Array) -> Any:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@kernel("GlobalMaxPool")
def global_max_pool(n: Attributes, x: Array) -> Any:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@kernel("GlobalLpPool")
def global_lp_pool(n: Attributes, x: Array) -> Any:
    return (np.abs(x) ** n.int("p")).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / n.int("p"))
