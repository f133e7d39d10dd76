"""The two transposes of a convolution: for its input and for its weight."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.emit.arrays import arange, count, dim, move_axis, product, reshape, shape_of, transpose, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.registry import guarded_lowering, lowering, primitive


@dataclass(frozen=True)
class Windows:
    """Where a convolution's windows lie. The padding at the end follows from the sizes, so only the start is given."""

    strides: list[int]
    dilations: list[int]
    group: int
    pads_before: Tensor

    @property
    def axes(self) -> list[int]:
        return list(range(2, 2 + len(self.strides)))

    def span(self, counts: Tensor, kernel: Tensor) -> Tensor:
        """How much of the padded image this many windows cover."""
        return (counts - 1) * self.strides + (kernel - 1) * self.dilations + 1

    def padded(self, x: Tensor, counts: Tensor, kernel: Tensor) -> Tensor:
        """`x`, with enough zeros around it for this many windows."""
        after = op.Max(self.span(counts, kernel) - shape_of(x, 2) - self.pads_before, 0)
        pads = vector(self.pads_before, after)
        return x if pads.numbers == [0] * 2 * len(self.axes) else op.Pad(x, pads, None, self.axes)


def windows_of(n: Call, w: Tensor, *, large: Tensor, small: Tensor) -> Windows:
    """`large` is the image that the windows lie in, and `small` has an element for each window."""
    rank, auto_pad = (w.rank or 0) - 2, n.string("auto_pad")
    strides, dilations = n.ints("strides", [1] * rank), n.ints("dilations", [1] * rank)
    windows = Windows(strides, dilations, n.int("group"), vector([0] * rank))
    if auto_pad.startswith("SAME") or n.has("output_shape"):
        span = windows.span(shape_of(small, 2), shape_of(w, 2)) + n.ints("output_padding", [0] * rank)
        total = op.Max(span - shape_of(large, 2), 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    else:
        before = vector([0] * rank if auto_pad == "VALID" else n.ints("pads", [0] * rank)[:rank])
    return Windows(strides, dilations, n.int("group"), before)


def conv_input_grad(g: Tensor, w: Tensor, windows: Windows, *, like: Tensor) -> Tensor:
    return _emit("ConvInputGrad", g, w, windows, like)


def conv_weight_grad(g: Tensor, x: Tensor, windows: Windows, *, like: Tensor) -> Tensor:
    return _emit("ConvWeightGrad", g, x, windows, like)


def _emit(op_type: str, g: Tensor, other: Tensor, windows: Windows, like: Tensor) -> Tensor:
    strides, dilations, group = windows.strides, windows.dilations, windows.group
    return primitive(
        op_type, g, other, windows.pads_before, like=like, strides=strides, dilations=dilations, group=group
    )


def operands_of(n: Call) -> tuple[Tensor, Tensor, Windows, Tensor]:
    g, other, pads_before, sizes = n.inputs
    return g, other, Windows(n.ints("strides"), n.ints("dilations"), n.int("group"), pads_before), sizes


@lowering("ConvInputGrad")
def _spread_then_crop(n: Call) -> Tensor:
    g, w, windows, sizes = operands_of(n)
    spread = op.ConvTranspose(g, w, strides=windows.strides, dilations=windows.dilations, group=windows.group)
    end = windows.pads_before + sizes[2:]
    uncovered = op.Max(end - shape_of(spread, 2), 0)
    whole = op.Pad(spread, vector([0] * len(windows.axes), uncovered), None, windows.axes)
    return op.Slice(whole, windows.pads_before, end, windows.axes)


@guarded_lowering("ConvInputGrad")
def _one_conv_transpose(n: Call) -> Tensor | None:
    g, w, windows, sizes = operands_of(n)
    before = windows.pads_before.numbers
    after = (windows.span(shape_of(g, 2), shape_of(w, 2)) - sizes[2:] - windows.pads_before).numbers
    if before is None or after is None or any(-pad >= stride for pad, stride in zip(after, windows.strides)):
        return None
    return op.ConvTranspose(
        g,
        w,
        strides=windows.strides,
        dilations=windows.dilations,
        group=windows.group,
        pads=[*before, *(max(pad, 0) for pad in after)],
        output_padding=[max(-pad, 0) for pad in after],
    )


@lowering("ConvWeightGrad")
def _grouped_im2col(n: Call) -> Tensor:
    g, x, windows, sizes = operands_of(n)
    groups, filters, channels, taps = windows.group, sizes[:1], sizes[1:2], product(sizes[2:])
    rows = _pixel_rows(g)
    patches = reshape(patches_of(x, g, windows, sizes[2:]), dim(rows, 0), taps, groups, channels)
    by_group = reshape(transpose(patches, [2, 0, 1, 3]), groups, dim(rows, 0), taps * channels)
    grad = transpose(reshape(rows, dim(rows, 0), groups, filters // groups), [1, 2, 0]) @ by_group
    return _channels_before_taps(grad, sizes)


@guarded_lowering("ConvWeightGrad")
def _im2col(n: Call) -> Tensor | None:
    g, x, windows, sizes = operands_of(n)
    if windows.group != 1:
        return None
    rows = _pixel_rows(g)
    patches = reshape(patches_of(x, g, windows, sizes[2:]), dim(rows, 0), product(sizes[1:]))
    return _channels_before_taps(op.Gemm(rows, patches, transA=1), sizes)


@guarded_lowering("ConvWeightGrad")
def _depthwise(n: Call) -> Tensor | None:
    g, x, windows, sizes = operands_of(n)
    if sizes[:2].numbers != [windows.group, 1]:
        return None
    products = patches_of(x, g, windows, sizes[2:]) * op.Unsqueeze(_pixel_rows(g), [1])
    return reshape(transpose(op.ReduceSum(products, [0], keepdims=0), [1, 0]), sizes)


def _pixel_rows(image: Tensor) -> Tensor:
    """[examples * pixels, channels]"""
    flat = reshape(image, dim(image, 0), dim(image, 1), count(image, 2))
    return reshape(move_axis(flat, 1, 2), dim(image, 0) * count(image, 2), dim(image, 1))


def patches_of(x: Tensor, g: Tensor, windows: Windows, kernel: Tensor) -> Tensor:
    """[examples * windows, taps, channels]: one Gather of whole rows, from the image with its channels last."""
    counts, rank = shape_of(g, 2), len(windows.axes)
    image = windows.padded(x, counts, kernel)
    if product(kernel).numbers != [1] or shape_of(image, 2).facts.items != counts.facts.items or g.shape is None:
        offsets = []
        for axis, (stride, dilation) in enumerate(zip(windows.strides, windows.dilations)):
            pitch = count(image, 3 + axis) if axis + 1 < rank else vector(1)
            for sizes, step, position in ((counts, stride, axis), (kernel, dilation, rank + axis)):
                steps = arange(sizes[axis : axis + 1]) * (pitch * step)
                offsets.append(op.Unsqueeze(steps, np.delete(np.arange(2 * rank), position)))
        pixels = reshape(_pixel_rows(image), dim(x, 0), count(image, 2), dim(x, 1))
        rows = op.Gather(pixels, functools.reduce(operator.add, offsets), axis=1)
    else:
        rows = _pixel_rows(image)
    return reshape(rows, dim(g, 0) * product(counts), product(kernel), dim(x, 1))


def _channels_before_taps(grad: Tensor, sizes: Tensor) -> Tensor:
    taps = product(sizes[2:])
    if taps.numbers == [1]:
        return reshape(grad, sizes)
    return reshape(transpose(reshape(grad, sizes[:1], taps, sizes[1:2]), [0, 2, 1]), sizes)
