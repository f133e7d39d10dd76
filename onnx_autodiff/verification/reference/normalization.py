"""Normalizations. onnxruntime and ONNX's function bodies take their statistics in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.reference.registry import kernel


def _from_axis(n: Attributes, x: Array) -> tuple[int, ...]:
    return tuple(range(n.int("axis") % x.ndim, x.ndim))


def _per_channel(parameter: Array, x: Array) -> Array:
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - 1 - parameter.ndim))


@kernel("LayerNormalization")
def layer_norm(n: Attributes, x: Array, scale: Array, bias: Array | None = None) -> tuple[Array, ...]:
    axes = _from_axis(n, x)
    mean = x.mean(axes, keepdims=True)
    inverse = 1 / np.sqrt(x.var(axes, keepdims=True) + n.float("epsilon"))
    return (x - mean) * inverse * scale + (0 if bias is None else bias), mean, inverse


@kernel("RMSNormalization")
def rms_norm(n: Attributes, x: Array, scale: Array) -> Any:
    return x / np.sqrt(np.square(x).mean(_from_axis(n, x), keepdims=True) + n.float("epsilon")) * scale


@kernel("InstanceNormalization", "GroupNormalization")
def group_norm(n: Attributes, x: Array, scale: Array, bias: Array) -> Any:
    groups = x.reshape(len(x), n.int("num_groups", x.shape[1]), -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + n.float("epsilon"))
    return normal.reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)


@kernel("BatchNormalization")
def batch_norm(n: Attributes, x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
    running: tuple[Array, ...] = ()
    if n.int("training_mode"):
        axes, kept = (0, *range(2, x.ndim)), n.float("momentum")
        old_mean, old_variance, mean, variance = mean, variance, x.mean(axes), x.var(axes)
        running = (kept * old_mean + (1 - kept) * mean, kept * old_variance + (1 - kept) * variance)
    gain = scale / np.sqrt(variance + n.float("epsilon"))
    return x * _per_channel(gain, x) + _per_channel(bias - mean * gain, x), *running


@kernel("LRN")
def local_response_norm(n: Attributes, x: Array) -> Any:
    size = n.int("size")
    padded = np.pad(np.square(x), [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    energy = sum(padded[:, start : start + x.shape[1]] for start in range(size))
    return x / (n.float("bias") + n.float("alpha") / size * energy) ** n.float("beta")
