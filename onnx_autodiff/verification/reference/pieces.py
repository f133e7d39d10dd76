"""Operators that are smooth only piece by piece. Near a recorded run, each stays on the piece that it was on.

Differences then cross none of the millions of kinks in a deep network. Exactly on a kink, the piece is PyTorch's.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.reference.registry import Kernel, Visit, registrar
from onnx_autodiff.verification.reference.windows import each_tap, sliding_axes

# Like kernels, but called with the recorded `Visit` before the inputs.
PIECES: dict[str, Kernel] = {}
piece = registrar(PIECES)


@piece("Floor", "Ceil", "Round", "Sign", "Hardmax", "ConstantOfShape", "EyeLike")
@piece("Bernoulli", "RandomNormalLike", "RandomUniformLike")
def unchanged(n: Attributes, then: Visit, *inputs: Array) -> tuple[Array, ...]:
    return tuple(then.outputs)


@piece("Relu")
def relu(n: Attributes, then: Visit, x: Array) -> Array:
    return np.where(then.inputs[0] > 0, x, 0.0)


@piece("LeakyRelu", "PRelu")
def leaky_relu(n: Attributes, then: Visit, x: Array, slope: Array | None = None) -> Array:
    return np.where(then.inputs[0] > 0, x, x * (n.float("alpha") if slope is None else slope))


@piece("Clip")
def clip(n: Attributes, then: Visit, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    before = then.inputs[0]
    if low is not None:
        x, before = np.where(before < then.inputs[1], low, x), np.maximum(before, then.inputs[1])
    return x if high is None else np.where(before > then.inputs[2], high, x)


@piece("MaxPool")
def max_pool(n: Attributes, then: Visit, x: Array) -> tuple[Array, ...]:
    maxima, *indices = then.outputs
    y = maxima.astype(np.float64)
    # Backwards, so that the first of several equal pixels is written last.
    for _, stops, pixels in reversed(list(each_tap(list(sliding_axes(n, x.shape[2:], n.ints("kernel_shape")))))):
        np.copyto(y[stops], x[pixels], where=then.inputs[0][pixels] == maxima[stops])
    return y, *indices


@piece("Dropout")
def dropout(n: Attributes, then: Visit, x: Array, ratio: Array | None = None, training: Array | None = None) -> Any:
    if training is None or not training:
        return x, *then.outputs[1:]
    mask = then.outputs[1]
    return x * mask / (1 - (0.5 if ratio is None else ratio)), mask
