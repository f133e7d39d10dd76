"""Normalisation layers, and Dropout."""

from __future__ import annotations

import functools
import operator

import onnx_ir as ir

from onnx_autodiff.emit.arrays import along, count, divide_by_count, expand, rank_of, reshape_like, scalar
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.randomness import draws
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.rules.registry import Grads, gradient_rule


@gradient_rule("LayerNormalization", broadcasts=True, all_outputs=True)
def layer_normalization(n: Call, gs: Grads) -> Grads:
    (x, scale), axis = n.inputs[:2], n.int("axis")
    g, g_mean, g_inverse_deviation = (*gs, None, None)[:3]
    axes, size = op.Range(axis, scalar(rank_of(x)) if axis >= 0 else 0, 1), count(x, axis)
    if x.dtype == ir.DataType.DOUBLE:  # The operator's own statistics have single precision.
        mean = op.ReduceMean(x, axes)
        inverse_deviation = 1 / op.Sqrt(op.ReduceMean((x - mean) * (x - mean), axes) + n.float("epsilon"))
    else:
        mean, inverse_deviation = n.extra_output(1).cast(x.dtype), n.extra_output(2).cast(x.dtype)
    normal = (x - mean) * inverse_deviation

    def scaled_mean(t: Tensor) -> Tensor:
        if x.shape and scale.shape == x.shape[axis:] == x.shape[-1:]:
            return t @ op.Unsqueeze(divide_by_count(scale, size), [1])  # One pass instead of two.
        return op.ReduceMean(t * scale, axes)

    terms = []
    if g is not None:
        terms.append((g * scale - scaled_mean(g) - normal * scaled_mean(g * normal)) * inverse_deviation)
    if g_mean is not None:
        terms.append(expand(divide_by_count(g_mean.cast(x.dtype), size), x))
    if g_inverse_deviation is not None:
        terms.append(
            divide_by_count(-g_inverse_deviation.cast(x.dtype), size) * inverse_deviation * inverse_deviation * normal
        )
    return functools.reduce(operator.add, terms), None if g is None else g * normal, g


@gradient_rule("BatchNormalization")
def batch_normalization(n: Call, g: Tensor) -> Grads:
    if n.int("training_mode"):
        raise Unsupported("it is in training mode")
    x = n.inputs[0]
    scale, _, mean, variance = (along(parameter.cast(x.dtype), 1, x) for parameter in n.inputs[1:])
    inverse_deviation = 1 / op.Sqrt(variance + n.float("epsilon"))
    slope = scale * inverse_deviation
    d_bias, d_scale = sum_to(g, scale), sum_to(g * (x - mean), scale) * inverse_deviation
    by_channel = d_scale, d_bias, -d_bias * slope, d_scale * slope * inverse_deviation * -0.5
    return g * slope, *(
        reshape_like(d, parameter).cast(parameter.dtype) for d, parameter in zip(by_channel, n.inputs[1:])
    )


@gradient_rule("Dropout", wrt=[0], structural=[1])
def dropout(n: Call, g: Tensor) -> Tensor:
    ratio, training = n.optional(1), n.optional(2)
    if training is None or not draws(n.node):
        return g
    dropped = training.cast(g.dtype) * (0.5 if ratio is None else ratio.cast(g.dtype))
    return g * n.extra_output(1).cast(g.dtype) / scalar(1 - dropped)
