"""Operators that read an image between its pixels, as a Gather of the nearby pixels and a weighted sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    count,
    dim,
    ones_vector,
    product,
    rank_of,
    reshape,
    shape_of,
    transpose,
    vector,
    widened,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.registry import expansion
from onnx_autodiff.primitives.stop import detached

_INT64 = ir.DataType.INT64
_CUBIC = -0.75  # The free parameter of Keys' kernel.


class Taps(NamedTuple):
    """Along one axis of an image: the pixels that each point reads, and their weights. The last axis lists them."""

    indices: Tensor
    weights: Tensor

    def clamped(self, size: Tensor) -> Taps:
        return Taps(op.Min(op.Max(self.indices, 0), size - 1), self.weights)

    def zero_outside(self, size: Tensor) -> Taps:
        inside = self.clamped(size).indices
        return Taps(inside, self.weights * op.Equal(inside, self.indices).cast(self.weights.dtype))

    def reflected(self, size: Tensor, *, repeats_edge: bool) -> Taps:
        period = 2 * size if repeats_edge else op.Max(2 * size - 2, 1)
        phase = self.indices % period
        return Taps(op.Min(phase, period - int(repeats_edge) - phase), self.weights)


@expansion("GridSample")
def grid_sample(n: Call) -> Tensor:
    x, grid = n.inputs
    rank = (x.rank or grid.rank or 5) - 2  # Further axes of size 1 change nothing.
    sizes = vector(ones_vector(rank + 2 - rank_of(x)), shape_of(x, 2))
    points = reshape(widened(grid), dim(x, 0), count(grid, 1, -1), dim(grid, -1))
    points = op.Pad(points, vector(0, rank - dim(grid, -1)), None, [2])
    axes = []
    for axis in range(rank):
        size, unit = sizes[axis : axis + 1], op.Gather(points, rank - 1 - axis, axis=2) + 1
        extent = size.cast(unit.dtype)
        at = unit / 2 * (extent - 1) if n.int("align_corners") else (unit * extent - 1) / 2
        axes.append((_grid_taps(n, at, size), size))
    terms = _weighted_pixels(x, 1, op.Unsqueeze(arange(dim(x, 0)), [1, 2]), axes)
    y = transpose(op.ReduceSum(terms, [2], keepdims=0), [0, 2, 1])
    return reshape(y, shape_of(x, 0, 2), shape_of(grid, 1, -1)).cast(x.dtype)


def _grid_taps(n: Call, at: Tensor, size: Tensor) -> Taps:
    mode, padding = n.string("mode"), n.string("padding_mode")
    if mode == "linear" and padding != "zeros":  # As in PyTorch, the slope at the outermost pixels is 0.
        fixed = detached(at)
        at = op.Where(op.Equal(fixed, 0) | op.Equal(fixed, (size - 1).cast(at.dtype)), fixed, at)
    taps = {"nearest": _nearest, "linear": _linear, "cubic": _cubic}[mode](at)
    if padding == "reflection":
        return taps.reflected(size, repeats_edge=not n.int("align_corners"))
    return taps.clamped(size) if padding == "border" else taps.zero_outside(size)


@expansion("DeformConv")
def deformable_conv(n: Call) -> Tensor:
    (x, w, offset), bias, mask = n.inputs[:3], n.optional(3), n.optional(4)
    if (rank := (x.rank or w.rank or offset.rank or len(n.ints("kernel_shape", [])) + 2) - 2) == 0:
        raise Unsupported("the number of its image axes is not known until it runs")
    batch, groups, kernel, counts = dim(x, 0), n.int("group"), shape_of(w, 2), shape_of(offset, 2)
    images, taps, windows = batch * n.int("offset_group"), product(kernel), product(counts)
    shifts, axes = reshape(widened(offset), images, taps, rank, windows), []
    geometry = n.ints("strides", [1] * rank), n.ints("dilations", [1] * rank), n.ints("pads", [0] * rank)
    for axis, (stride, dilation, pad) in enumerate(zip(*geometry)):
        regular = op.Unsqueeze(_coordinates(kernel, axis) * dilation, [1]) + (_coordinates(counts, axis) * stride - pad)
        at = op.Gather(shifts, axis, axis=2) + regular.cast(shifts.dtype)
        axes.append((_linear(at).zero_outside(dim(x, 2 + axis)), dim(x, 2 + axis)))
    terms = _weighted_pixels(x, n.int("offset_group"), op.Unsqueeze(arange(images), [1, 2, 3]), axes)
    patches = op.ReduceSum(terms, [3], keepdims=0).cast(x.dtype)
    if mask is not None:
        patches = patches * reshape(mask, images, taps, windows, 1)
    columns = reshape(transpose(patches, [0, 3, 1, 2]), batch, groups, count(w, 1), windows)
    y = reshape(reshape(w, groups, dim(w, 0) // groups, count(w, 1)) @ columns, batch, dim(w, 0), windows)
    return reshape(y if bias is None else y + op.Unsqueeze(bias, [1]), batch, dim(w, 0), counts)


def _coordinates(sizes: Tensor, axis: int) -> Tensor:
    """For each element of a tensor of these sizes, its index along one axis."""
    return arange(product(sizes)) // product(sizes[axis + 1 :]) % sizes[axis : axis + 1]


@expansion("RoiAlign")
def roi_align(n: Call) -> Tensor:
    x, rois, examples = n.inputs
    is_centred = n.string("coordinate_transformation_mode") == "half_pixel"
    boxes = reshape(widened(rois), dim(rois, 0), 4) * n.float("spatial_scale") - (0.5 if is_centred else 0)
    axes, counts = [], []
    grid = [n.int("output_height"), n.int("output_width")]
    # The axes are (region, bin, row of samples, column of samples). OpenVINO broadcasts wrongly over more than six.
    for axis, bins in enumerate(grid):
        start, end = (op.Unsqueeze(op.Gather(boxes, at - axis, axis=1), [1, 2, 3]) for at in (1, 3))
        pitch = (end - start if is_centred else op.Max(end - start, 1)) / bins
        ratio = n.int("sampling_ratio")
        wanted = vector(ratio) if ratio > 0 else op.Ceil(detached(pitch)).cast(_INT64)
        samples = op.Max(wanted, 1)
        # Each region takes as many samples as the largest, by repeating its last one.
        steps = op.Unsqueeze(arange(op.Max(op.ReduceMax(samples), 1)), [0, 1, 3 - axis])
        within = (op.Min(steps, samples - 1).cast(pitch.dtype) + 0.5) / samples.cast(pitch.dtype)
        at = start + (op.Unsqueeze(_coordinates(vector(grid), axis), [0, 2, 3]).cast(pitch.dtype) + within) * pitch
        size = dim(x, 2 + axis)
        is_inside = (detached(at) >= -1) & (detached(at) <= size.cast(at.dtype)) & (wanted > 0)
        indices, weights = _linear(op.Min(op.Max(at, 0), (size - 1).cast(at.dtype))).clamped(size)
        axes.append((Taps(indices, weights * op.Unsqueeze(is_inside.cast(at.dtype), [-1])), size))
        counts.append((steps < samples).cast(at.dtype) / samples.cast(at.dtype))
    terms = _weighted_pixels(x, 1, op.Unsqueeze(examples, [1, 2, 3, 4]), axes)
    if n.string("mode") == "max":  # Of the weighted corners, not of their sum: so says the standard's reference.
        pooled = op.ReduceMax(terms, [2, 3, 4], keepdims=0)
    else:
        shares = op.Unsqueeze(counts[0] * counts[1], [-1])
        pooled = op.ReduceSum(op.ReduceSum(terms, [4], keepdims=0) * shares, [2, 3], keepdims=0)
    return reshape(transpose(pooled, [0, 2, 1]), dim(rois, 0), dim(x, 1), grid).cast(x.dtype)


def _nearest(at: Tensor) -> Taps:
    indices = op.Unsqueeze(op.Round(at), [-1]).cast(_INT64)
    return Taps(indices, ones_vector(vector(1)).cast(at.dtype))


def _linear(at: Tensor) -> Taps:
    below, fraction = _split(at)
    return Taps(below + vector([0, 1]), op.Concat(1 - fraction, fraction, axis=-1))


def _cubic(at: Tensor) -> Taps:
    below, t = _split(at)
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [_CUBIC * d * (d - 1) * (d - 1) for d in (t, 1 - t)]
    return Taps(below + vector([-1, 0, 1, 2]), op.Concat(far[0], *near, far[1], axis=-1))


def _split(at: Tensor) -> tuple[Tensor, Tensor]:
    """The whole and the fractional part, each with one more axis."""
    at = op.Unsqueeze(at, [-1])
    whole = op.Floor(detached(at))
    return whole.cast(_INT64), at - whole


def _weighted_pixels(x: Tensor, groups: int, chosen: Tensor, axes: Sequence[tuple[Taps, Tensor]]) -> Tensor:
    """As (point..., tap, channel). Each group of channels is an image, and `chosen` picks one for each point."""
    images, channels, pixels = dim(x, 0) * groups, dim(x, 1) // groups, count(x, 2)
    table = reshape(transpose(reshape(widened(x), images, channels, pixels), [0, 2, 1]), images * pixels, channels)
    rows, weights = chosen, None
    for taps, size in axes:
        rows = _merge_last(op.Unsqueeze(rows * size, [-1]) + op.Unsqueeze(taps.indices, [-2]))
        outer = None if weights is None else op.Unsqueeze(weights, [-1]) * op.Unsqueeze(taps.weights, [-2])
        weights = taps.weights if outer is None else _merge_last(outer)
    return op.Gather(table, rows) * op.Unsqueeze(weights, [-1]).cast(table.dtype)


def _merge_last(x: Tensor) -> Tensor:
    return reshape(x, shape_of(x, 0, -2), count(x, -2))
