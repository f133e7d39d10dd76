"""The function that `--straight-through` differentiates: each rounding error stays what it was in the record.

So in a replay, quantized integers move by fractions of a level. They travel as floats until they are dequantized.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.schemas import NEWEST_OPSET, input_type_variables
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.reference import windows
from onnx_autodiff.verification.reference.quantized import centred, real, rounded, spread
from onnx_autodiff.verification.reference.registry import KERNELS, Kernel, Visit, listed, registrar
from onnx_autodiff.verification.values import Datum, is_float

_MS = "com.microsoft."
_MOST_INPUTS = 9

# Each gives its operator's first output before rounding: a real number, or that over a scale with its zero point.
_UNROUNDED: dict[str, Kernel] = {}
_unrounded = registrar(_UNROUNDED)


def cross(n: Attributes, then: Visit, inputs: list[Datum]) -> list[Datum] | None:
    """The outputs of a node that rounds, or None for any other node."""
    name, recorded = operator_name(n.node), then.outputs[0]
    if name == "DynamicQuantizeLinear":  # As in PyTorch, fitting the range has no gradient.
        return listed((recorded + (inputs[0] - then.inputs[0]) / then.outputs[1], *then.outputs[1:]))
    if name in ("Cast", "CastLike") and carries_fractions(then, inputs) and recorded.dtype.kind in "iu":
        return inputs[:1]
    if name == f"{_MS}DynamicQuantizeLSTM":
        runs = zip(then.outputs, _dynamic_lstm(n, *inputs), _dynamic_lstm(n, *then.inputs))
        return [None if y is None else y + (now - before) for y, now, before in runs]
    if name not in _UNROUNDED or (name in ("Round", "Sign") and is_ours(n.node)):
        return None
    absent = [None] * (_MOST_INPUTS - len(inputs))
    now, before = (_UNROUNDED[name](n, *arguments, *absent) for arguments in (inputs, then.inputs))
    if not isinstance(now, tuple):
        return listed(recorded + (now - before))
    dtype = ir.DataType.from_numpy(recorded.dtype)
    level = rounded(before[0], before[1], dtype)
    in_range = (level >= float(dtype.min)) & (level <= float(dtype.max))
    return listed(recorded.astype(np.float64) + in_range * (now[0] - before[0]))


def carries_fractions(then: Visit, inputs: list[Datum]) -> bool:
    return any(is_float(now) and not is_float(before) for now, before in zip(inputs, then.inputs))


def in_one_type(n: Attributes, inputs: list[Datum]) -> list[Datum]:
    """`inputs`, with floats for the integers that must have the same type as a fractional one."""
    if n.schema is None:
        return inputs
    variables = input_type_variables(n.schema)
    typed = [(variables[min(index, len(variables) - 1)], x) for index, x in enumerate(inputs)]
    floats = {variable for variable, x in typed if is_float(x)}
    return [x.astype(np.float64) if variable in floats and isinstance(x, np.ndarray) else x for variable, x in typed]


def _levels(n: Attributes, y: Array, scale: Array | None, zero: Array | None, axis: int = -1) -> Any:
    return y if scale is None else (y / spread(n, scale, y, axis), spread(n, zero, y, axis))


def _channels_first(n: Attributes, function: Callable[[Array], Array], x: Array) -> Array:
    return np.moveaxis(function(np.moveaxis(x, -1, 1)), 1, -1) if n.int("channels_last", 0) else function(x)


def _dynamic_lstm(n: Attributes, *x: Any) -> list[Datum]:
    def weight(levels: Array, scale: Array, zero: Array) -> Any:
        shape = (len(levels), -1, 1)
        return (levels.swapaxes(1, 2).astype(np.float64) - zero.reshape(shape)) * scale.reshape(shape)

    plain = Attributes(ir.Node("", "LSTM", [], n.node.attributes, num_outputs=3), {"": NEWEST_OPSET})
    return listed(KERNELS["LSTM"](plain, x[0], weight(x[1], *x[8:10]), weight(x[2], *x[10:12]), *x[3:8]))


@_unrounded("Round", "Sign")
def _round(n: Attributes, *x: Array) -> Array:
    return x[0]


@_unrounded("QuantizeLinear", f"{_MS}QuantizeLinear")
def _quantize(n: Attributes, *x: Array) -> Any:
    return _levels(n, x[0], x[1], x[2], n.int("axis", 1))


@_unrounded("MatMulInteger")
def _matmul_integer(n: Attributes, *x: Array) -> Any:
    return centred(n, x[0], x[2], -2) @ centred(n, x[1], x[3])


@_unrounded("ConvInteger")
def _conv_integer(n: Attributes, *x: Array) -> Array:
    return windows.conv(n, centred(n, x[0], x[2]), centred(n, x[1], x[3], 0))


@_unrounded("QLinearMatMul")
def _matmul(n: Attributes, *x: Array) -> Any:
    return _levels(n, real(n, x[0], x[1], x[2], -2) @ real(n, x[3], x[4], x[5]), x[6], x[7])


@_unrounded("QLinearConv", f"{_MS}QLinearConv")
def _conv(n: Attributes, *x: Any) -> Any:
    w, bias = real(n, x[3], x[4], x[5], 0), None if x[8] is None else x[8] * x[1] * x[4]
    return _levels(n, _channels_first(n, lambda image: windows.conv(n, image, w, bias), real(n, *x[:3])), x[6], x[7])


@_unrounded(f"{_MS}QGemm")
def _gemm(n: Attributes, *x: Any) -> Any:
    a, b = x[0].T if n.int("transA", 0) else x[0], x[3].T if n.int("transB", 0) else x[3]
    total = centred(n, a, x[2]) @ centred(n, b, x[5]) + (0 if x[6] is None else x[6])
    return _levels(n, n.float("alpha", 1.0) * total * x[1] * x[4], x[7], x[8])


@_unrounded(f"{_MS}DynamicQuantizeMatMul")
def _dynamic_matmul(n: Attributes, *x: Any) -> Any:
    return x[0] @ real(n, *x[1:4]) + (0 if x[4] is None else x[4])


@_unrounded(f"{_MS}MatMulIntegerToFloat")
def _matmul_to_float(n: Attributes, *x: Any) -> Any:
    return centred(n, x[0], x[4]) @ centred(n, x[1], x[5]) * x[2] * x[3] + (0 if x[6] is None else x[6])


@_unrounded(f"{_MS}QLinearAdd", f"{_MS}QLinearMul")
def _binary(n: Attributes, *x: Any) -> Any:
    combine = operator.add if n.node.op_type == "QLinearAdd" else operator.mul
    return _levels(n, combine(real(n, *x[:3]), real(n, *x[3:6])), x[6], x[7])


@_unrounded(f"{_MS}QLinearWhere")
def _where(n: Attributes, *x: Any) -> Any:
    return _levels(n, np.where(x[0], real(n, *x[1:4]), real(n, *x[4:7])), x[7], x[8])


@_unrounded(f"{_MS}QLinearConcat")
def _concat(n: Attributes, *x: Any) -> Any:
    parts = [real(n, *x[start : start + 3]) for start in range(2, len(n.node.inputs), 3)]
    return _levels(n, np.concatenate(parts, n.int("axis")), x[0], x[1])


@_unrounded(*(f"{_MS}QLinear{name}" for name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")))
def _unary(n: Attributes, *x: Any) -> Any:
    plain = KERNELS[n.node.op_type.removeprefix("QLinear")]
    return _levels(n, _channels_first(n, lambda image: plain(n, image), real(n, *x[:3])), x[3], x[4])


@_unrounded(f"{_MS}QLinearSoftmax")
def _softmax(n: Attributes, *x: Any) -> Any:
    logits = real(n, *x[:3])
    axis = n.int("axis", -1) % logits.ndim
    axes = axis if n.int("opset") >= 13 else tuple(range(axis, logits.ndim))
    powers = np.exp(logits - logits.max(axes, keepdims=True))
    return _levels(n, powers / powers.sum(axes, keepdims=True), x[3], x[4])
