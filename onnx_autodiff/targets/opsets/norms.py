"""Forms of the normalisations. Statistics are taken in single precision at least."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import along, axes_from, count, dim, flat, plus, reshape, reshape_like, vector, widened
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Operand, Tensor, op
from onnx_autodiff.targets.opsets.registry import before


def moments(x: Tensor, axes: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean, and the variance."""
    wide = widened(x)
    mean = op.ReduceMean(wide, axes)
    centred = wide - mean
    return centred, mean, op.ReduceMean(centred * centred, axes)


@before(17, "LayerNormalization")
def layer_normalization(n: Call) -> list[Tensor]:
    (x, scale), bias = n.inputs[:2], n.optional(2)
    centred, mean, variance = moments(x, axes_from(n.int("axis"), x))
    inverse_deviation = op.Reciprocal(op.Sqrt(variance + n.float("epsilon")))
    y = plus((centred * inverse_deviation).cast(x.dtype) * scale, bias)
    return [result.cast(like.dtype) for result, like in zip((y, mean, inverse_deviation), n.outputs)]


@before(23, "RMSNormalization")
def rms_normalization(n: Call) -> Tensor:
    x, scale = widened(n.inputs[0]), n.inputs[1]
    mean_square = op.ReduceMean(x * x, axes_from(n.int("axis"), x))
    return (x / op.Sqrt(mean_square + n.float("epsilon"))).cast(scale.dtype) * scale


@before(21, "GroupNormalization")
def group_normalization(n: Call) -> Tensor:
    """That of opset 18 has a scale for each group, not for each channel."""
    (x, scale, bias), groups = n.inputs, n.int("num_groups")
    centred, _, variance = moments(reshape(x, dim(x, 0), groups, count(x, 1) // groups), [2])
    return _by_channel(reshape_like(centred / op.Sqrt(variance + n.float("epsilon")), x), x, scale, bias)


@before(15, "BatchNormalization")
def batch_normalization(n: Call) -> list[Tensor] | None:
    """It had one type for all its inputs, and before opset 14 another training mode."""
    is_plain = not n.int("training_mode") and all(x.dtype == n.output.dtype for x in n.inputs)
    return None if is_plain else batch_normalization_by_formula(n)


def batch_normalization_by_formula(n: Call) -> list[Tensor]:
    x, scale, bias, *running = n.inputs
    if n.int("training_mode"):
        centred, mean, variance = moments(x, vector(0, axes_from(2, x)))
    else:
        mean, variance = (_along_channels(widened(statistic), x) for statistic in running)
        centred = widened(x) - mean
    kept = n.float("momentum")
    updated = (old * kept + flat(new).cast(old.dtype) * (1 - kept) for old, new in zip(running, (mean, variance)))
    return [_by_channel(centred / op.Sqrt(variance + n.float("epsilon")), x, scale, bias), *updated]


def _by_channel(normal: Tensor, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return normal.cast(x.dtype) * _along_channels(scale.cast(x.dtype), x) + _along_channels(bias.cast(x.dtype), x)


def _along_channels(parameter: Tensor, x: Tensor) -> Tensor:
    return parameter if x.rank == 1 else along(parameter, 1, x)
