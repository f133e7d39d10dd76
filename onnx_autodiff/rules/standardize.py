"""Normalisations that take their statistics over channels, groups or chosen axes."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import (
    along,
    count,
    dim,
    divide_by_count,
    reshape,
    reshape_like,
    scalar,
    vector,
    widened,
    zeros_like,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.rules.registry import Grads, gradient_rule

_MVN_EPSILON = 1e-9  # The standard adds this to the deviation.


@gradient_rule("InstanceNormalization", "GroupNormalization")
def group_normalization(n: Call, g: Tensor) -> Grads:
    x, scale, _ = n.inputs
    groups = vector(n.int("num_groups")) if n.has("num_groups") else dim(x, 1)
    members = dim(x, 1) // groups if n.has("num_groups") else vector(1)
    grouped, g = (reshape(widened(t), dim(x, 0), groups, members, count(x, 2)) for t in (x, g))
    gain = reshape(widened(scale), groups, members, 1)

    def group_mean(channel_sums: Tensor) -> Tensor:
        return divide_by_count(op.ReduceSum(channel_sums, [2]), members * count(x, 2))

    centred = grouped - group_mean(op.ReduceSum(grouped, [3]))
    inverse = 1 / op.Sqrt(group_mean(op.ReduceSum(centred * centred, [3])) + n.float("epsilon"))
    d_bias, d_scale = op.ReduceSum(g, [3]), op.ReduceSum(g * centred, [3]) * inverse
    shift, tilt = group_mean(d_bias * gain) * inverse, group_mean(d_scale * gain) * inverse * inverse
    grads = g * (gain * inverse) - shift - centred * tilt, op.ReduceSum(d_scale, [0]), op.ReduceSum(d_bias, [0])
    return [reshape_like(d, t).cast(t.dtype) for d, t in zip(grads, n.inputs)]


@gradient_rule("BatchNormalization", all_outputs=True)
def batch_normalization(n: Call, gs: Grads) -> Grads:
    g, g_mean, g_variance = (*gs, None, None)[:3]
    g = zeros_like(n.output) if g is None else g
    grads = _in_training(n, g, g_mean, g_variance) if n.int("training_mode") else _in_inference(n, g)
    return [None if d is None else reshape_like(d, t).cast(t.dtype) for d, t in zip(grads, n.inputs)]


def _in_inference(n: Call, g: Tensor) -> Grads:
    x = n.inputs[0]
    scale, _, mean, variance = (along(parameter.cast(x.dtype), 1, x) for parameter in n.inputs[1:])
    inverse_deviation = 1 / op.Sqrt(variance + n.float("epsilon"))
    slope = scale * inverse_deviation
    d_bias, d_scale = sum_to(g, scale), sum_to(g * (x - mean), scale) * inverse_deviation
    return g * slope, d_scale, d_bias, -d_bias * slope, d_scale * slope * inverse_deviation * -0.5


def _in_training(n: Call, g: Tensor, g_mean: Tensor | None, g_variance: Tensor | None) -> Grads:
    """The running statistics are never read: onnxruntime overwrites them in place."""
    x, scale, momentum = *n.inputs[:2], n.float("momentum")
    channels = count(scale)
    x, g = (reshape(widened(t), dim(x, 0), channels, count(x, 2)) for t in (x, g))

    def by_channel(t: Tensor) -> Tensor:
        return reshape(t.cast(x.dtype), channels, 1)

    def total(t: Tensor) -> Tensor:
        return op.ReduceSum(op.ReduceSum(t, [2]), [0])

    size = scalar(dim(x, 0) * dim(x, 2)).cast(x.dtype)
    centred = x - total(x) / size
    inverse_deviation = 1 / op.Sqrt(total(centred * centred) / size + n.float("epsilon"))
    slope = by_channel(scale) * inverse_deviation
    d_bias, d_scale = total(g), total(g * centred) * inverse_deviation
    shift, tilt = d_bias * slope, d_scale * slope * inverse_deviation
    if g_mean is not None:
        shift = shift - by_channel(g_mean) * (1 - momentum)
    if g_variance is not None:
        tilt = tilt - by_channel(g_variance) * (2 * (1 - momentum))
    dx = g * slope - shift / size - centred * (tilt / size)
    return dx, d_scale, d_bias, *(None if t is None else t * momentum for t in (g_mean, g_variance))


@gradient_rule("MeanVarianceNormalization")
def mean_variance_normalization(n: Call, g: Tensor) -> Tensor:
    x, y, axes = widened(n.inputs[0]), widened(n.output), n.ints("axes")
    centred, wide = x - op.ReduceMean(x, axes), widened(g)
    deviation = op.Sqrt(op.ReduceMean(centred * centred, axes)) + _MVN_EPSILON
    return ((wide - op.ReduceMean(wide, axes) - y * op.ReduceMean(wide * y, axes)) / deviation).cast(g.dtype)


@gradient_rule("LRN")
def local_response_normalization(n: Call, g: Tensor) -> Tensor:
    (x,), size, beta = n.inputs, n.int("size"), n.float("beta")
    stack, g = (reshape(t, dim(x, 0), 1, dim(x, 1), count(x, 2)) for t in (x, g))

    def nearby_mean(t: Tensor, before: int) -> Tensor:
        padded = op.Pad(t, [before, size - 1 - before], None, [2])
        return op.AveragePool(padded, kernel_shape=[size, 1]) * n.float("alpha")

    energy = n.float("bias") + nearby_mean(stack * stack, (size - 1) // 2)
    direct = g * op.Pow(energy, constant(-beta, g.dtype))
    return reshape_like(direct - stack * nearby_mean(direct * stack / energy, size // 2) * (2 * beta), x)
