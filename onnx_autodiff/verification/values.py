"""What flows along an edge at run time: a tensor, a sequence of tensors, or an empty optional."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes.facts import FLOATS

Datum = Any  # An array, a list of arrays, None, or the list of dicts that ZipMap gives.

_FLOAT_TYPES = frozenset(dtype.numpy() for dtype in FLOATS)
_SMALL = 1e-3  # An output below this may be all rounding, as is the mean of a normalized tensor.


def tensors_in(datum: Datum) -> list[Array]:
    return [item for item in (datum if isinstance(datum, list) else [datum]) if isinstance(item, np.ndarray)]


def is_float(datum: Datum) -> bool:
    return any(tensor.dtype in _FLOAT_TYPES for tensor in tensors_in(datum))


def as_float(datum: Datum, dtype: np.dtype[Any] | type = np.float64) -> Datum:
    """`datum` with its floats in this type, and anything else as it is."""
    if isinstance(datum, list):
        return [as_float(item, dtype) for item in datum]
    return datum.astype(dtype, copy=False) if is_float(datum) else datum


def shape_of(datum: Datum) -> list[Any] | None:
    if isinstance(datum, list):
        return [shape_of(item) for item in datum]
    return list(datum.shape) if isinstance(datum, np.ndarray) else None


def flatten(datum: Datum) -> Array:
    parts = [tensor.ravel() for tensor in tensors_in(datum)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0)])


def unflatten(flat: Array, like: Datum) -> Datum:
    if not isinstance(like, list):
        return None if like is None else flat.reshape(like.shape)
    ends = np.cumsum([tensor.size for tensor in like], dtype=int)
    return [part.reshape(tensor.shape) for part, tensor in zip(np.split(flat, ends), like)]


def dot(a: Array, b: Array) -> float:
    """Summed in float64, without a float64 copy of either."""
    return float(np.einsum("i,i->", a, b, dtype=np.float64))


def norm(flat: Array) -> float:
    return float(np.sqrt(dot(flat, flat)))


def distance(got: Datum, wanted: Datum) -> float:
    """The norm of the difference, relative to that of `wanted`. Infinities and NaNs must match exactly."""
    if shape_of(got) != shape_of(wanted):
        return np.inf
    a, b = flatten(as_float(got)), flatten(as_float(wanted))
    if not is_float(wanted):
        return 0.0 if np.array_equal(a, b) else np.inf
    finite = np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or not np.isfinite(a[finite]).all():
        return np.inf
    weights = 1 / damping(b[finite])
    difference = norm((a[finite] - b[finite]) * weights)
    return difference and difference / (norm(b[finite] * weights) + _SMALL * float(np.sqrt(b.size)))


def damping(flat: Array) -> Array:
    """What to divide by, so that a few huge elements, such as masked scores, do not drown all the others."""
    return np.where(np.isfinite(flat), np.maximum(1, np.abs(flat) / 100), np.inf)
