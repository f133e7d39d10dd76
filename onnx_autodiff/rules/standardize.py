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
from onnx_autodiff.graph.marks import GIVEN_BATCH_STATISTICS
from onnx_autodiff.graph.schemas import MVN_EPSILON
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.rules.registry import Grads, gradient_rule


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
    g, *running = (*gs, None, None)[:3]
    g = zeros_like(n.output) if g is None else g
    is_training = n.int("training_mode") or GIVEN_BATCH_STATISTICS in n.node.meta
    grads = _in_training(n, g, *running) if is_training else _in_inference(n, g)
    return [None if d is None else reshape_like(d, t).cast(t.dtype) for d, t in zip(grads, n.inputs)]


def _in_inference(n: Call, g: Tensor) -> Grads:
    x = n.inputs[0]
    scale, _, mean, variance = (_by_channel(parameter, x) for parameter in n.inputs[1:])
    inverse_deviation = 1 / op.Sqrt(variance + n.float("epsilon"))
    slope = scale * inverse_deviation
    d_bias, d_scale = sum_to(g, scale), sum_to(g * (x - mean), scale) * inverse_deviation
    return g * slope, d_scale, d_bias, -d_bias * slope, d_scale * slope * inverse_deviation * -0.5


def _in_training(n: Call, g: Tensor, g_mean: Tensor | None, g_variance: Tensor | None) -> Grads:
    """The input's gradient includes its part in the batch's statistics."""
    x, g, momentum = widened(n.inputs[0]), widened(g), n.float("momentum")
    scale, size = _by_channel(n.inputs[1], x), scalar(dim(x, 0) * count(x, 2)).cast(x.dtype)
    if n.int("training_mode"):  # It is given running statistics, which onnxruntime overwrites in place.
        centred = x - sum_to(x, scale) / size
        variance = sum_to(centred * centred, scale) / size
    else:
        centred, variance = x - _by_channel(n.inputs[3], x), _by_channel(n.inputs[4], x)
    inverse_deviation = 1 / op.Sqrt(variance + n.float("epsilon"))
    slope = scale * inverse_deviation
    # The mean was rounded. Were that left in, the gradient would not sum to zero, and a large input would amplify it.
    rounding, d_bias = sum_to(centred, scale) / size, sum_to(g, scale)
    d_scale = (sum_to(g * centred, scale) - d_bias * rounding) * inverse_deviation
    shift, tilt = d_bias * slope, d_scale * slope * inverse_deviation
    if g_mean is not None:
        shift = shift - _by_channel(g_mean, x) * (1 - momentum)
    if g_variance is not None:
        tilt = tilt - _by_channel(g_variance, x) * (2 * (1 - momentum))
    dx = g * slope - (shift - rounding * tilt) / size - centred * (tilt / size)
    return dx, d_scale, d_bias, *(None if t is None else t * momentum for t in (g_mean, g_variance))


def _by_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return along(parameter.cast(x.dtype), 1, x)


@gradient_rule("MeanVarianceNormalization")
def mean_variance_normalization(n: Call, g: Tensor) -> Tensor:
    x, y, axes = widened(n.inputs[0]), widened(n.output), n.ints("axes")
    centred, wide = x - op.ReduceMean(x, axes), widened(g)
    deviation = op.Sqrt(op.ReduceMean(centred * centred, axes)) + MVN_EPSILON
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
