"""Convolutions, pools, norms and Resize. A float32 twin of a node gives only sizes, which its kernel knows best."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    along,
    axes_from,
    count,
    dim,
    flip,
    full,
    move_axis,
    pad_or_crop,
    reshape,
    reshape_like,
    shape_of,
    transpose,
    vector,
)
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Operator, Tensor, constant, op
from onnx_autodiff.graph.schemas import MVN_EPSILON
from onnx_autodiff.graph.scopes import producer_of
from onnx_autodiff.primitives.conv import Windows, patches_of, windows_of
from onnx_autodiff.primitives.registry import Form
from onnx_autodiff.rules.resize import taps_along
from onnx_autodiff.targets.opsets import norms
from onnx_autodiff.targets.pools import axes_of

_SINGLE = ir.DataType.FLOAT


def _twin(n: Call, x: Tensor | None = None) -> Tensor:
    inputs = [n.inputs[0] if x is None else x, *map(n.optional, range(1, len(n.node.inputs)))]
    narrow = (x.cast(_SINGLE) if x is not None and x.facts.is_float else x for x in inputs)
    return Operator(n.node.op_type)(*narrow, **n.node.attributes)


def _by_channel(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + along(bias, 1, y)


def _as_image(rows: Tensor, like: Tensor) -> Tensor:
    """From a row for each pixel of each example."""
    return reshape_like(transpose(reshape(rows, dim(like, 0), count(like, 2), dim(like, 1)), [0, 2, 1]), like)


def _conv(n: Call) -> Tensor | None:
    (x, w), y, groups = n.inputs[:2], _twin(n), n.int("group")
    if w.rank is None:
        return None
    patches, taps, channels = (
        patches_of(x, y, windows_of(n, w, large=x, small=y), shape_of(w, 2)),
        count(w, 2),
        dim(w, 1),
    )
    by_group = transpose(reshape(patches, dim(patches, 0), taps, groups, channels), [2, 0, 1, 3])
    filters = transpose(reshape(w, groups, dim(w, 0) // groups, channels, taps), [0, 3, 2, 1])
    rows = reshape(by_group, groups, dim(patches, 0), taps * channels) @ reshape(
        filters, groups, taps * channels, dim(filters, 3)
    )
    return _by_channel(_as_image(transpose(rows, [1, 0, 2]), y), n.optional(2))


def _conv_transpose(n: Call) -> Tensor | None:
    """The convolution, by the mirrored kernel, of the image with zeros between its pixels."""
    (x, w), y, groups = n.inputs[:2], _twin(n), n.int("group")
    if w.rank is None:
        return None
    windows, kernel = windows_of(n, w, large=y, small=x), shape_of(w, 2)
    for axis, stride in zip(windows.axes, windows.strides):
        spaced = op.Pad(op.Unsqueeze(x, [axis + 1]), [0, stride - 1], None, [axis + 1])
        x, w = reshape(spaced, shape_of(x, 0, axis), dim(x, axis) * stride, shape_of(x, axis + 1)), flip(w, axis)
    reach = (kernel - 1) * windows.dilations
    amounts = vector(reach - windows.pads_before, shape_of(y, 2) + windows.pads_before - shape_of(x, 2))
    swapped = transpose(reshape(w, groups, dim(w, 0) // groups, dim(w, 1), count(w, 2)), [0, 2, 1, 3])
    filters = reshape(swapped, dim(w, 1) * groups, dim(w, 0) // groups, kernel)
    padded = pad_or_crop(x, amounts, vector(windows.axes))
    return reshape_like(op.Conv(padded, filters, n.optional(2), dilations=windows.dilations, group=groups), y)


def _window_sums(n: Call, x: Tensor) -> Tensor:
    y = _twin(n, x)
    axes = list(axes_of(n, shape_of(x), shape_of(y)))
    windows = Windows([a.stride for a in axes], [a.dilation for a in axes], 1, vector(*(a.before for a in axes)))
    return _as_image(op.ReduceSum(patches_of(x, y, windows, vector(n.ints("kernel_shape"))), [1]), y)


def _average_pool(n: Call) -> Tensor:
    """The kernel's mean of ones shows what it divides by."""
    (x,) = n.inputs
    ones = full(vector(1, 1, *(dim(x, 2 + axis) for axis in range(len(n.ints("kernel_shape"))))), 1, x.dtype)
    return _window_sums(n, x) / op.Round(_window_sums(n, ones) / _twin(n, ones).cast(x.dtype))


def _lp_pool(n: Call) -> Tensor:
    (x,), p = n.inputs, constant(n.int("p"), ir.DataType.DOUBLE)
    powers = op.Pow(op.Abs(x), p)
    return op.Pow(_window_sums(n, powers) if n.has("kernel_shape") else op.ReduceSum(powers, axes_from(2, x)), 1 / p)


def _instance_normalization(n: Call) -> Tensor:
    x, scale, bias = n.inputs
    centred, _, variance = norms.moments(x, axes_from(2, x))
    return _by_channel(centred / op.Sqrt(variance + n.float("epsilon")) * along(scale, 1, x), bias)


def _mean_variance_normalization(n: Call) -> Tensor:
    centred, _, variance = norms.moments(n.inputs[0], vector(n.ints("axes")))
    return centred / (op.Sqrt(variance) + MVN_EPSILON)


def _local_response_normalization(n: Call) -> Tensor:
    (x,), size = n.inputs, n.int("size")
    squares = op.Pad(reshape(x * x, dim(x, 0), 1, dim(x, 1), count(x, 2)), [(size - 1) // 2, size // 2], None, [2])
    energy = reshape_like(op.AveragePool(squares, kernel_shape=[size, 1]), x) * n.float("alpha") + n.float("bias")
    return x * op.Pow(energy, constant(-n.float("beta"), x.dtype))


def _resize(n: Call) -> Tensor | None:
    """The taps' weights are the float32 kernel's, since the standard gives the scales in that type."""
    x, twin = n.inputs[0], Call(producer_of(_twin(n).value), current_builder().model)
    if x.rank is None or n.string("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    axes = [axis % x.rank for axis in n.ints("axes", list(range(x.rank)))]
    for entry, axis in enumerate(axes):
        if (found := taps_along(twin, vector(axes), entry)) is not None:
            read = op.Gather(move_axis(x, axis, -1), found[0], axis=-1)
            x = move_axis(op.ReduceSum(read * found[1].cast(x.dtype), [-1], keepdims=0), -1, axis)
    return reshape_like(x, twin.output)


FORMS: dict[str, Form] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "AveragePool": _average_pool,
    **dict.fromkeys(("LpPool", "GlobalLpPool"), _lp_pool),
    "GlobalAveragePool": lambda n: op.ReduceMean(n.inputs[0], axes_from(2, n.inputs[0])),
    "GlobalMaxPool": lambda n: op.ReduceMax(n.inputs[0], axes_from(2, n.inputs[0])),
    "LayerNormalization": norms.layer_normalization,
    "RMSNormalization": norms.rms_normalization,
    "GroupNormalization": norms.group_normalization,
    "InstanceNormalization": _instance_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "LRN": _local_response_normalization,
    "Resize": _resize,
}
