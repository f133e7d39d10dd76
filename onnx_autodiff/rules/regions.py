"""Operators that lay a grid over an image: AffineGrid, Col2Im and MaxRoiPool."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    as_matrix,
    count,
    dim,
    identity_matrix,
    product,
    reshape,
    reshape_like,
    shape_of,
    transpose,
    vector,
    widened,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import map_trips
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.primitives.scatter import add_at_positions
from onnx_autodiff.rules.registry import gradient_rule

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


@gradient_rule("AffineGrid", wrt=[0])
def affine_grid(n: Call, g: Tensor) -> Tensor:
    theta, size = n.inputs
    unmoved = op.Unsqueeze(identity_matrix(dim(theta, 1), dim(theta, 2), theta.dtype), [0])
    points = as_matrix(op.AffineGrid(unmoved, vector(1, size[1:]), align_corners=n.int("align_corners")))
    moves = reshape(g, dim(theta, 0), shape_of(points))
    return transpose(moves, [0, 2, 1]) @ op.Pad(points, [0, 0, 0, 1], 1)


@gradient_rule("Col2Im", wrt=[0])
def col_to_image(n: Call, g: Tensor) -> Tensor:
    x, image, block = n.inputs
    if (rank := len(image.facts.items or block.facts.items or ())) == 0:
        raise Unsupported("the number of its image axes is not known until it runs")
    strides, dilations = n.ints("strides", [1] * rank), n.ints("dilations", [1] * rank)
    if rank > 2 and max(dilations) > 1:
        raise Unsupported("onnxruntime computes it wrongly with dilations on three or more axes")
    pads = n.ints("pads", [0] * 2 * rank)
    padded = image + pads[:rank] + pads[rank:]
    counts = (padded - (block - 1) * dilations - 1) // strides + 1

    def offsets(sizes: Tensor, steps: list[int]) -> Tensor:
        total = vector(0)
        for axis, step in enumerate(steps):
            total = op.Unsqueeze(total * padded[axis : axis + 1], [-1]) + arange(sizes[axis : axis + 1]) * step
        return reshape(total, product(sizes))

    maps = reshape(op.Pad(g, pads, None, list(range(2, 2 + rank))), count(n.output, 0, 2), product(padded))
    taps = op.Unsqueeze(offsets(block, dilations), [1]) + offsets(counts, strides)
    return reshape_like(op.Gather(maps, taps, axis=1), x)


@gradient_rule("MaxRoiPool", wrt=[0], structural=[1])
def max_roi_pool(n: Call, g: Tensor) -> Tensor:
    """The first of a bin's largest elements takes the gradient."""
    (x, rois), (rows, columns) = n.inputs, n.ints("pooled_shape")
    channels, height, width = dim(x, 1), dim(x, 2), dim(x, 3)

    def winners(i: Tensor) -> list[Tensor]:
        roi = reshape(op.Gather(rois, i).cast(FLOAT), 5)
        example, scaled = roi[:1].cast(INT64), roi[1:] * n.float("spatial_scale")
        box = op.Sign(scaled) * op.Floor(op.Abs(scaled) + 0.5)
        image = reshape(widened(op.Gather(x, example)), channels, height, width)
        best, column = _largest_in_bins(image, box[0:1], box[2:3], columns)
        best, row = _largest_in_bins(transpose(best, [0, 2, 1]), box[1:2], box[3:4], rows)
        best, row = transpose(best, [0, 2, 1]), transpose(row, [0, 2, 1])
        planes = op.Unsqueeze(example * channels + arange(channels), [1, 2])
        return [(planes * height + row) * width + op.GatherElements(column, row, axis=1), best]

    where, best = map_trips(dim(rois, 0), winners)
    # An empty bin gives 0. To OpenVINO, its largest element is the lowest finite number.
    is_read = reshape_like(best, n.output) > float(best.dtype.min)
    return add_at_positions(n.gate(g, is_read), where, shape_of(x))


def _largest_in_bins(x: Tensor, first: Tensor, last: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Along the last of three axes: each bin's largest element, and its index."""
    edges = op.Unsqueeze(arange(vector(bins + 1)).cast(FLOAT) * (op.Max(last - first + 1, 1) / bins), [1])
    at = arange(dim(x, 2)).cast(FLOAT) - first
    candidates = op.Where((at >= op.Floor(edges[:-1])) & (at < op.Ceil(edges[1:])), op.Unsqueeze(x, [2]), -math.inf)
    return op.ReduceMax(candidates, [3], keepdims=0), op.ArgMax(candidates, axis=3, keepdims=0)
