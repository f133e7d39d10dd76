"""Operators that rearrange, repeat, join or cut a tensor."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    dim,
    ones_vector,
    pad_or_crop,
    reshape,
    reshape_like,
    shape_of,
    transpose,
    vector,
    zeros_like,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.traits import RESHAPES
from onnx_autodiff.primitives.registry import private
from onnx_autodiff.primitives.scatter import route_back, unslice
from onnx_autodiff.rules.registry import Grads, gradient_rule


@gradient_rule(*RESHAPES, wrt=[0])
def reshape_(n: Call, g: Tensor) -> Tensor:
    return reshape_like(g, n.inputs[0])


@gradient_rule("Transpose")
def transpose_(n: Call, g: Tensor) -> Tensor:
    return transpose(g, np.argsort(n.ints("perm")).tolist()) if n.has("perm") else op.Transpose(g)


@gradient_rule("Expand", wrt=[0], broadcasts=True)
def expand(n: Call, g: Tensor) -> Tensor:
    return g


@gradient_rule("Tile", wrt=[0])
def tile(n: Call, g: Tensor) -> Tensor:
    x, repeats = n.inputs
    axes = arange(2 * shape_of(repeats))
    interleaved = op.Gather(vector(repeats, shape_of(x)), axes // 2 + axes % 2 * shape_of(repeats))
    copies = arange(shape_of(repeats)) * 2
    return reshape_like(op.ReduceSum(reshape(g, interleaved), copies, noop_with_empty_axes=1), x)


@gradient_rule("Concat")
def concat(n: Call, g: Tensor) -> Grads:
    axis = n.int("axis")
    return op.Split.outputs(len(n.inputs), g, vector(*(dim(x, axis) for x in n.inputs)), axis=axis)


@gradient_rule("Split", wrt=[0], all_outputs=True)
def split(n: Call, gs: Grads) -> Tensor:
    return op.Concat(*(zeros_like(y) if g is None else g for g, y in zip(gs, n.outputs)), axis=n.int("axis"))


@gradient_rule("Slice", wrt=[0])
def slice_(n: Call, g: Tensor) -> Tensor:
    x, starts, ends = n.inputs[:3]
    axes, steps = n.optional(3), n.optional(4)
    axes = arange(shape_of(starts)) if axes is None else axes
    return unslice(g, starts, ends, axes, ones_vector(shape_of(starts)) if steps is None else steps, like=x)


@gradient_rule("Pad", wrt=[0, 2])
def pad(n: Call, g: Tensor) -> Grads:
    (x, pads), axes, mode = n.inputs[:2], n.optional(3), n.string("mode")
    if mode != "constant" and x.rank and pads.numbers and min(pads.numbers) >= 0 and (axes is None or axes.numbers):
        padded = range(x.rank) if axes is None else axes.numbers or ()
        for axis, before, after in zip(padded, pads.numbers, pads.numbers[len(padded) :]):
            g = _folded_back(g, axis % x.rank, dim(x, axis), before, mode) if before or after else g
        return reshape_like(g, x), None
    if mode != "constant":
        return route_back(g, x, lambda positions: op.Pad(positions, pads, None, axes, mode=mode)), None
    fill, is_border = n.optional(2), op.Pad(zeros_like(x), pads, 1, axes)
    return pad_or_crop(g, -pads, axes), None if fill is None else reshape_like(op.ReduceSum(g * is_border), fill)


def _folded_back(g: Tensor, axis: int, size: Tensor, before: int, mode: str) -> Tensor:
    """Along one axis, each element of the border gives its gradient to the one that it repeats."""
    places = arange(dim(g, axis)) - before
    if mode == "reflect":
        period = op.Max(2 * size - 2, 1)
        places = op.Min(places % period, period - places % period)
    places = places % size if mode == "wrap" else op.Min(op.Max(places, 0), size - 1)
    return private("ScatterAdd", g, places, vector(shape_of(g, 0, axis), size, shape_of(g, axis + 1)), axis=axis)


@gradient_rule("CenterCropPad", wrt=[0])
def center_crop_pad(n: Call, g: Tensor) -> Tensor:
    x, wanted = n.inputs
    axes = vector(n.ints("axes")) if n.has("axes") else arange(shape_of(wanted))
    removed = op.Gather(shape_of(x), axes) - wanted.cast(ir.DataType.INT64)
    before = op.Div(removed, 2)  # Rounded towards zero, as both cropping and padding round.
    return pad_or_crop(g, vector(before, removed - before), axes)


@gradient_rule("Trilu", wrt=[0])
def trilu(n: Call, g: Tensor) -> Tensor:
    return op.Trilu(g, n.optional(1), upper=n.int("upper"))


@gradient_rule("ReverseSequence", wrt=[0])
def reverse_sequence(n: Call, g: Tensor) -> Tensor:
    return op.ReverseSequence(g, n.inputs[1], **n.node.attributes)


@gradient_rule("SpaceToDepth")
def space_to_depth(n: Call, g: Tensor) -> Tensor:
    return op.DepthToSpace(g, blocksize=n.int("blocksize"), mode=n.string("mode", "DCR"))


@gradient_rule("DepthToSpace")
def depth_to_space(n: Call, g: Tensor) -> Tensor:
    (x,), block = n.inputs, n.int("blocksize")
    blocks = reshape(g, dim(x, 0), dim(n.output, 1), dim(x, 2), block, dim(x, 3), block)
    return reshape_like(transpose(blocks, [0, 3, 5, 1, 2, 4] if n.string("mode") == "DCR" else [0, 1, 3, 5, 2, 4]), x)
