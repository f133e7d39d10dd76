"""Elementwise operators and casts that onnxruntime lacks in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes.facts import FLOATS
from onnx_autodiff.verification.reference.registry import KERNELS, Kernel, kernel


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _softplus(x: Array) -> Any:
    return np.logaddexp(x, 0)


def _without_attributes(function: Callable[[Array], Any]) -> Kernel:
    return lambda n, x: function(x)


_UNARY: dict[str, Callable[[Array], Any]] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Det": np.linalg.det,
    "Erf": _erf,
    "Expm1": np.expm1,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Log1p": np.log1p,
    "Sigmoid": lambda x: np.exp(-_softplus(-x)),
    "Sinh": np.sinh,
    "Softplus": _softplus,
    "Tan": np.tan,
}
KERNELS.update({name: _without_attributes(function) for name, function in _UNARY.items()})


@kernel("LeakyRelu")
def leaky_relu(n: Attributes, x: Array) -> Array:
    return np.where(x > 0, x, n.float("alpha", 0.01) * x)


@kernel("PRelu")
def prelu(n: Attributes, x: Array, slope: Array) -> Array:
    return np.where(x > 0, x, slope * x)


@kernel("HardSigmoid")
def hard_sigmoid(n: Attributes, x: Array) -> Any:
    return np.clip(n.float("alpha") * x + n.float("beta"), 0, 1)


@kernel("Celu")
def celu(n: Attributes, x: Array) -> Array:
    return np.where(x > 0, x, n.float("alpha") * np.expm1(x / n.float("alpha")))


@kernel("Mean")
def mean(n: Attributes, *terms: Array) -> Any:
    return sum(terms) / len(terms)


@kernel("Where")
def where(n: Attributes, condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@kernel("Cast")
def cast(n: Attributes, x: Array) -> Array:
    to = ir.DataType(n.int("to"))
    if to == ir.DataType.STRING:
        return x.astype(str).astype(object)
    return x.astype(np.float64 if to in FLOATS else to.numpy(), copy=False)


@kernel("CastLike")
def cast_like(n: Attributes, x: Array, like: Array) -> Array:
    return x.astype(like.dtype, copy=False)
