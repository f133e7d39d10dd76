"""Forms of the operators that lay a grid over an image."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import reshape, swap_last_axes
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.targets.popart.layout import cut
from onnx_autodiff.targets.popart.registry import form
from onnx_autodiff.targets.popart.static import setting, sizes


@form("AffineGrid")
def affine_grid(n: Call) -> Tensor:
    theta, (examples, _, *image) = n.inputs[0], setting(n.inputs[1], "size")
    ends = [1 if n.int("align_corners") else 1 - 1 / size for size in image]
    grid = np.meshgrid(*(np.linspace(-end, end, size) for end, size in zip(ends, image)), indexing="ij")
    points = np.stack([*reversed(grid), np.ones(image)], -1).reshape(-1, len(image) + 1)
    return reshape(constant(points, theta.dtype) @ swap_last_axes(theta), examples, image, len(image))


@form("MaxRoiPool")
def max_roi_pool(n: Call) -> Tensor:
    """An empty bin gives 0."""
    x, rois = n.inputs[0], n.inputs[1].cast(ir.DataType.FLOAT)
    scaled = cut(rois, 1, 1, 5) * n.float("spatial_scale")
    boxes = reshape(op.Sign(scaled) * op.Floor(op.Abs(scaled) + 0.5), sizes(rois)[0], 4, 1, 1, 1)
    best = op.Gather(x, op.Gather(rois, 0, axis=1).cast(ir.DataType.INT32))
    for side, bins in enumerate(reversed(n.ints("pooled_shape"))):
        first, last = cut(boxes, 1, side, side + 1), cut(boxes, 1, side + 2, side + 3)
        width, at = op.Max(last - first + 1, 1) / bins, np.arange(sizes(best)[-1]) - first
        edges = np.arange(bins)[:, None]
        is_inside = (at >= op.Floor(width * edges)) & (at < op.Ceil(width * (edges + 1)))
        best = swap_last_axes(op.ReduceMax(op.Where(is_inside, op.Unsqueeze(best, [3]), -math.inf), [4], keepdims=0))
    return op.Where(best > -math.inf, best, 0)
