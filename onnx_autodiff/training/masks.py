"""Random masks as a hash of a key and each element's position, so that a resumed run draws the same ones."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import count, reshape_like, scalar
from onnx_autodiff.emit.tensor import Tensor, constant, op

_WORD = ir.DataType.UINT32  # Its products wrap, on every runtime.
_HALF = 1 << 16
_SPREAD, _OFFSETS = 0x9E3779B1, (0x85EBCA6B, 0xC2B2AE35)  # Odd, and with no pattern in their bits


def key_of(numbers: Iterable[Tensor]) -> Tensor:
    """One word that depends on all these integers."""
    words = (scalar(number).cast(_WORD) for number in numbers)
    return functools.reduce(lambda key, word: _fold(_mix(key + word)), words, constant(1, _WORD))


def keep_mask(like: Tensor, key: Tensor, ratio: Tensor) -> Tensor:
    """False at about `ratio` of the elements."""
    places = op.Range(*(bound.cast(ir.DataType.INT32) for bound in (constant(0), scalar(count(like)), constant(1))))
    words = _mix(places.cast(_WORD) + key)
    return reshape_like(words.cast(ir.DataType.FLOAT) >= ratio.cast(ir.DataType.FLOAT) * 2.0**32, like)


def _mix(word: Tensor) -> Tensor:
    """Each round multiplies by its own high half. Xor is the usual way to break linearity, but IPUs import none."""
    mixed = word * _SPREAD
    for offset in _OFFSETS:
        mixed = (mixed // _HALF + offset) * mixed + word
    return mixed


def _fold(word: Tensor) -> Tensor:
    """A product carries only upwards, so its low bits are the weak ones."""
    return word + word // _HALF
