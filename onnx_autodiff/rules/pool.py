"""Pooling."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import (
    arange,
    count,
    dim,
    divide_by_count,
    divide_or_zero,
    expand,
    full,
    reshape,
    reshape_like,
    scalar,
    shape_of,
    vector,
    widened,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.primitives.pool import unpool
from onnx_autodiff.primitives.scatter import add_elements
from onnx_autodiff.primitives.spread import spread
from onnx_autodiff.rules.registry import gradient_rule


@gradient_rule("MaxPool")
def max_pool(n: Call, g: Tensor) -> Tensor:
    """The first of a window's largest elements takes the gradient."""
    (x,) = n.inputs
    if n.int("storage_order"):
        _, positions = op.MaxPool.outputs(2, x, **{**n.node.attributes, "storage_order": 0})
    else:
        positions = n.extra_output(1)
    return unpool(g, positions, n)


@gradient_rule("GlobalAveragePool")
def global_average_pool(n: Call, g: Tensor) -> Tensor:
    (x,) = n.inputs
    return expand(divide_by_count(g, count(x, 2)), x)


@gradient_rule("GlobalMaxPool")
def global_max_pool(n: Call, g: Tensor) -> Tensor:
    (x,) = n.inputs
    maps = reshape(x, count(x, 0, 2), count(x, 2))
    return reshape_like(add_elements(shape_of(maps), op.ArgMax(maps, axis=1), reshape(g, count(g), 1), axis=1), x)


@gradient_rule("AveragePool")
def average_pool(n: Call, g: Tensor) -> Tensor:
    (x,) = n.inputs
    is_padded = any(n.ints("pads", [])) or n.string("auto_pad").startswith("SAME") or n.int("ceil_mode")
    if n.int("count_include_pad") and is_padded:
        # How much of each window's divisor is image. The operator knows best which padding it counts.
        ones = full(vector(1, 1, *(dim(x, axis) for axis in _image_axes(n))), 1, widened(g).dtype)
        g = g * op.AveragePool(ones, **n.node.attributes).cast(g.dtype)
    return _over_windows(n, g, averaged=True)


@gradient_rule("LpPool")
def lp_pool(n: Call, g: Tensor) -> Tensor:
    return _over_windows(n, _outer_slope(n, g), averaged=False) * _inner_slope(n)


@gradient_rule("GlobalLpPool")
def global_lp_pool(n: Call, g: Tensor) -> Tensor:
    return _outer_slope(n, g) * _inner_slope(n)


def _outer_slope(n: Call, g: Tensor) -> Tensor:
    """A window of zeros gets a zero gradient."""
    return divide_or_zero(g, op.Pow(n.output, constant(n.int("p") - 1, g.dtype)))


def _inner_slope(n: Call) -> Tensor:
    (x,) = n.inputs
    return x if n.int("p") == 2 else op.Sign(x) * op.Pow(op.Abs(x), constant(n.int("p") - 1, x.dtype))


def _image_axes(n: Call) -> range:
    return range(2, 2 + len(n.ints("kernel_shape")))


def _over_windows(n: Call, g: Tensor, *, averaged: bool) -> Tensor:
    """The transpose of summing, or averaging, the part of each window that lies in the image."""
    (x,), kernel, auto_pad = n.inputs, n.ints("kernel_shape"), n.string("auto_pad")
    ones = [1] * len(kernel)
    pads = n.ints("pads", [0] * len(kernel)) if auto_pad in ("NOTSET", "") else [0] * len(kernel)
    for axis, width, stride, dilation, pad in zip(
        _image_axes(n), kernel, n.ints("strides", ones), n.ints("dilations", ones), pads
    ):
        size = end = dim(x, axis)
        before = vector(pad)
        if auto_pad.startswith("SAME"):
            # onnxruntime pads as if the window were not dilated.
            total = ((size + stride - 1) // stride - 1) * stride + width - size
            before = op.Div(total + int(auto_pad == "SAME_LOWER"), 2)
            if averaged:  # A stride longer than the window makes the padding negative, and its average obeys that.
                end = size + op.Min(total - before, 0)
        starts = arange(dim(n.output, axis)) * stride - before
        taps = op.Unsqueeze(starts, [1]) + op.Range(0, width * dilation, dilation)
        inside = op.Clip(taps, 0, scalar(end) - 1)
        weights = op.Equal(taps, inside).cast(g.dtype)
        if averaged:
            weights = weights / op.Max(op.ReduceSum(weights, [1]), 1)
        g = spread(g, inside, weights, axis=vector(axis), size=size, is_finite=n.is_finite)
    return reshape_like(g, x)
