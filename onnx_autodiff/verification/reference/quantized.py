"""Quantized operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.reference.registry import kernel


def _spread(n: Attributes, parameter: Array | None, x: Array) -> Array:
    """A scale or zero point, given for the tensor, for an axis or for blocks, in a shape that broadcasts to `x`."""
    numbers = np.zeros(()) if parameter is None else parameter.astype(np.float64)
    if numbers.size == 1:
        return numbers.reshape(())
    axis = n.int("axis") % x.ndim
    if block := n.int("block_size"):
        return numbers.take(np.arange(x.shape[axis]) // block, axis)
    return numbers.reshape(-1, *[1] * (x.ndim - 1 - axis))


@kernel("DequantizeLinear")
def dequantize(n: Attributes, x: Array, scale: Array, zero: Array | None = None) -> Any:
    return (x.astype(np.float64) - _spread(n, zero, x)) * _spread(n, scale, x)
