"""Quantizing and dequantizing. A value is rounded as onnxruntime rounds it, from its float32 quotient."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.reference.registry import kernel


def spread(n: Attributes, parameter: Array | None, x: Array, axis: int) -> Array:
    """A scale or zero point, given for the tensor, for an axis or for blocks, in a shape that broadcasts to `x`."""
    numbers = np.zeros(()) if parameter is None else parameter.astype(np.float64)
    if numbers.size == 1:
        return numbers.reshape(())
    if block := n.int("block_size", 0):
        return numbers.take(np.arange(x.shape[axis]) // block, axis)
    return numbers if numbers.ndim > 1 else numbers.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def centred(n: Attributes, x: Array, zero: Array | None, axis: int = -1) -> Any:
    return x.astype(np.float64) - spread(n, zero, x, axis)


def real(n: Attributes, x: Array, scale: Array, zero: Array | None = None, axis: int = -1) -> Any:
    return centred(n, x, zero, axis) * spread(n, scale, x, axis)


def rounded(quotient: Array, zero: Array, dtype: ir.DataType) -> Any:
    """The level, before it is limited to the range of its type."""
    return (np.rint(quotient) if dtype.is_integer() else quotient) + zero


@kernel("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(n: Attributes, x: Array, scale: Array, zero: Array | None = None) -> Any:
    return real(n, x, scale, zero, n.int("axis", 1))


@kernel("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(n: Attributes, x: Array, scale: Array, zero: Array | None = None) -> Any:
    axis, declared = n.int("axis", 1), ir.DataType(n.int("output_dtype", 0) or ir.DataType.UINT8)
    dtype = declared if zero is None else ir.DataType.from_numpy(zero.dtype)
    quotient = x.astype(np.float32) / spread(n, scale, x, axis).astype(np.float32)
    levels = rounded(quotient, spread(n, zero, x, axis), dtype)
    return np.clip(levels, float(dtype.min), float(dtype.max)).astype(dtype.numpy())


@kernel("DynamicQuantizeLinear")
def quantize_dynamically(n: Attributes, x: Array) -> tuple[Any, ...]:
    low, high = x.min(initial=0), x.max(initial=0)
    step = (np.float32(high) - np.float32(low)) / 255 or np.float32(1)
    zero = np.rint(np.clip(-np.float32(low) / step, 0, 255))
    levels = np.clip(np.rint(x.astype(np.float32) / step) + zero, 0, 255)
    return levels.astype(np.uint8), (high - low) / 255 or np.float64(1), zero.astype(np.uint8)
