"""Random masks and noise as a hash of a key and each element's position, so that a resumed run draws the same ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import count, product, reshape, reshape_like, scalar, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op

WORD = ir.DataType.INT32  # Its products wrap on every runtime. Some lack uint32 and int64, or get them wrong.
_HALF = 1 << 16
_SPREAD, _OFFSETS = 0x9E3779B1, (0x85EBCA6B, 0xC2B2AE35)  # Odd, and with no pattern in their bits


def key_of(numbers: Iterable[Tensor], dtype: ir.DataType) -> Tensor:
    """One word that depends on all these integers."""
    words = (scalar(number).cast(dtype) for number in numbers)
    return functools.reduce(lambda key, word: _fold(_mix(key + word, _high_half)), words, constant(1, dtype))


def keep_mask(like: Tensor, key: Tensor, ratio: Tensor) -> Tensor:
    """False at about `ratio` of the elements."""
    return reshape_like(_words(count(like), key) >= ratio.cast(ir.DataType.FLOAT) * 2.0**32 + int(key.dtype.min), like)


def noise(n: Call, key: Tensor) -> Tensor:
    """What a random operator other than Dropout draws."""
    operator, dtype = n.node.op_type, n.output.dtype
    sizes = shape_of(n.inputs[0]) if n.inputs else vector(n.ints("shape"))
    if operator == "Multinomial":
        sizes = vector(sizes[:1], n.int("sample_size"), 1)

    if operator == "Bernoulli":
        return (uniform(sizes, key) < n.inputs[0].cast(ir.DataType.FLOAT)).cast(dtype)
    if operator == "Multinomial":
        thresholds = op.Unsqueeze(op.CumSum(op.Softmax(n.inputs[0].cast(ir.DataType.FLOAT)), 1), [1])
        passed = uniform(sizes, key) * op.ReduceMax(thresholds, [2]) > thresholds
        return op.ReduceSum(passed.cast(ir.DataType.INT32), [2], keepdims=0).cast(dtype)
    if operator.startswith("RandomUniform"):
        return (n.float("low") + (n.float("high") - n.float("low")) * uniform(sizes, key)).cast(dtype)
    return (n.float("mean") + n.float("scale") * standard_normal(sizes, key)).cast(dtype)


def uniform(sizes: Tensor, key: Tensor, stream: int = 0) -> Tensor:
    """Between 0 and 1, and never either of them."""
    words = _words(product(sizes), key_of([key, constant(stream)], key.dtype)) - int(key.dtype.min)
    steps = op.Min(op.Floor(words / 2**9), 2**23 - 1)
    return reshape((steps + 0.5) / 2**23, sizes)


def standard_normal(sizes: Tensor, key: Tensor) -> Tensor:
    """After Box and Muller."""
    return op.Sqrt(-2 * op.Log(uniform(sizes, key))) * op.Cos(2 * math.pi * uniform(sizes, key, 1))


def _words(size: Tensor, key: Tensor) -> Tensor:
    """That many, as floats."""
    places = op.Range(*(bound.cast(ir.DataType.INT32) for bound in (constant(0), scalar(size), constant(1))))
    scrambler = _middle_half if key.dtype == WORD else _high_half
    return _mix(places.cast(key.dtype) + key, scrambler).cast(ir.DataType.FLOAT)


def _mix(word: Tensor, scrambler: Callable[[Tensor], Tensor]) -> Tensor:
    """Each round multiplies by some of its own bits. Xor is the usual way to break linearity, but IPUs import none."""
    mixed = word * constant(_SPREAD, word.dtype)
    for offset in _OFFSETS:
        mixed = (scrambler(mixed) + constant(offset, word.dtype)) * mixed + word
    return mixed


def _fold(word: Tensor) -> Tensor:
    """A product carries only upwards, so its low bits are the weak ones."""
    return word + _high_half(word)


# OpenVINO divides integers in single precision, so no dividend may have more than 24 significant bits.


def _high_half(word: Tensor) -> Tensor:
    return op.Div(word - op.Div(word * _HALF, _HALF), _HALF)


def _middle_half(word: Tensor) -> Tensor:
    """It takes half the time."""
    return op.Div(word * 2**8, _HALF)
