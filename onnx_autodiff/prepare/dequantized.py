"""What each quantized operator computes, in real numbers and before its result is rounded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, count, dim, move_axis, ones_vector, rank_of, reshape, scalar, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Operator, Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import DEQUANTIZERS
from onnx_autodiff.prepare.expand.fused_attention import attend_to_levels
from onnx_autodiff.prepare.expand.registry import expansion, traced_facts
from onnx_autodiff.shapes.facts import Facts
from onnx_autodiff.shapes.infer import SHAPE_RULES, Site

FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
_MS = "com.microsoft."


class Operands:
    """A quantized node's inputs as floats. `twins` holds the floats that stand for some of the integers."""

    def __init__(self, n: Call, twins: Mapping[ir.Value, Tensor] | None = None) -> None:
        self._n, self._twins = n, twins or {}

    def __getitem__(self, index: int) -> Tensor:
        x = self._given(index)
        return self._twins[x.value] if x.value in self._twins else x.cast(DOUBLE if x.dtype == DOUBLE else FLOAT)

    def levels(self, index: int) -> Tensor:
        """An input that may be a weight, of which onnxruntime would fold a Cast into a resident float copy."""
        x = self._given(index)
        return self[index] if stored_tensor(x.value) is None else op.DequantizeLinear(x, 1.0)

    def _given(self, index: int) -> Tensor:
        if (x := self._n.optional(index)) is None:
            raise Unsupported(f"it lacks its input {index}")
        return x

    def centred(self, index: int, zero: int, axis: int = -1) -> Tensor:
        """An input less its zero point."""
        levels = self.levels(index)
        return levels if self._n.optional(zero) is None else levels - self.spread(zero, axis, levels)

    def real(self, index: int, axis: int = -1) -> Tensor:
        """An input that is followed by its scale and its zero point."""
        levels = self.centred(index, index + 2, axis)
        return levels * self.spread(index + 1, axis, levels)

    def quantized(self, real: Tensor, scale: int, axis: int, rounded: Callable[[Tensor], Tensor]) -> Tensor:
        """The levels of the result, as floats, for the scale at this index and the zero point after it."""
        levels, dtype = rounded(real / self.spread(scale, axis, real)), self._n.output.dtype
        if self._n.optional(scale + 1) is not None:
            levels = levels + self.spread(scale + 1, axis, real)
        return op.Clip(levels, float(dtype.min), float(dtype.max))

    def spread(self, index: int, axis: int, like: Tensor) -> Tensor:
        """A scale or zero point for the tensor, for an axis or for blocks, shaped to broadcast to `like`."""
        parameter = self[index]
        if parameter.shape in ((), (1,)):
            return scalar(parameter)
        if block := self._n.int("block_size", 0):
            return op.Gather(parameter, arange(dim(like, axis)) // block, axis=axis)
        if axis == -1 or (parameter.rank or 0) > 1:
            return parameter
        # A single scale may come with an axis that `like` lacks.
        trailing = vector(-axis - 1) if axis < 0 else op.Max(rank_of(like) - (axis + 1), 0)
        return reshape(parameter, count(parameter), ones_vector(trailing))


Formula = Callable[[Call, Operands], Tensor]
Layer = Callable[[Call, Operands], Sequence[Tensor | None]]


@dataclass(frozen=True)
class RealForm:
    """`scale` is the index of the result's scale, which its zero point follows."""

    formula: Formula
    scale: int | None = None


def _result_facts(n: Site) -> Facts | None:
    if n.schema is not None:
        return None
    form = REAL_FORMS[operator_name(n.node)]
    (real,) = traced_facts(n, lambda call: form.formula(call, Operands(call)))
    if form.scale is None or n.optional(form.scale) is None:
        return real.shaped(real.shape, n.inputs[1].dtype if n.node.op_type == "DequantizeLinear" else FLOAT)
    levels = n.optional(form.scale + 1) or n.inputs[0]
    return real.shaped(real.shape, ir.DataType.UINT8 if levels.is_float else levels.dtype)


def _layer_facts(n: Site) -> list[Facts]:
    return traced_facts(n, lambda call: REAL_LAYERS[operator_name(n.node)](call, Operands(call)))


@expansion("DequantizeLinear")
def dequantize_linear(n: Call) -> Tensor:
    """For the gradient of a scale. A frozen weight's node is on no active path, and stays."""
    x, axis = Operands(n), n.int("axis")
    levels = x[0] if n.optional(2) is None else x[0] - x.spread(2, axis, x[0])
    scale = x.spread(1, axis, levels)
    return (levels.cast(scale.dtype) * scale).cast(n.output.dtype)


def _conv(n: Call, x: Operands) -> Tensor:
    bias = None if n.optional(8) is None else x[8] * x[1] * x[4]
    return _channels_first(n, x.real(0), lambda image: op.Conv(image, x.real(3, axis=0), bias, **_settings(n)))


def _gemm(n: Call, x: Operands) -> Tensor:
    bias = None if n.optional(6) is None else x[6] * x[1] * x[4]
    b = x.real(3, axis=0 if n.int("transB", 0) else -1)
    return op.Gemm(x.real(0), b, bias, beta=n.float("alpha", 1.0), **_settings(n))


def _dynamic_matmul(n: Call, x: Operands) -> Tensor:
    product = x[0] @ x.real(1)
    return product if n.optional(4) is None else product + x[4]


def _matmul_to_float(n: Call, x: Operands) -> Tensor:
    product = (x.centred(0, 4) @ x.centred(1, 5)) * x[2] * x[3]
    return product if n.optional(6) is None else product + x[6]


def _attention(n: Call, x: Operands) -> Sequence[Tensor | None]:
    return attend_to_levels(n, x.centred(0, 6) @ x.centred(1, 7))


def _dynamic_lstm(n: Call, x: Operands) -> Sequence[Tensor]:
    def weight(index: int, scale: int) -> Tensor:
        """It is stored as (direction, input, gate), with a scale for each direction or for each gate of each."""
        scales, zeros = (reshape(x[at], dim(x[at], 0), 1, count(x[at], 1)) for at in (scale, scale + 1))
        return move_axis((x.levels(index) - zeros) * scales, 1, 2)

    return op.LSTM.outputs(3, x[0], weight(1, 8), weight(2, 10), *map(n.optional, range(3, 8)), **_settings(n))


def _concat(n: Call, x: Operands) -> Tensor:
    return op.Concat(*map(x.real, range(2, len(n.node.inputs), 3)), axis=n.int("axis"))


def _unary(n: Call, x: Operands) -> Tensor:
    plain = Operator(n.node.op_type.removeprefix("QLinear"))
    return _channels_first(n, x.real(0), functools.partial(plain, **_settings(n)))


def _softmax(n: Call, x: Operands) -> Tensor:
    logits, axis = x.real(0), n.int("axis", -1)
    if n.int("opset") >= 13:
        return op.Softmax(logits, axis=axis)
    return reshape(op.Softmax(op.Flatten(logits, axis=axis)), op.Shape(logits))


def _settings(n: Call) -> dict[str, Any]:
    return {name: attribute for name, attribute in n.node.attributes.items() if name != "channels_last"}


def _channels_first(n: Call, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    return move_axis(function(move_axis(x, -1, 1)), 1, -1) if n.int("channels_last", 0) else function(x)


REAL_FORMS = {
    **dict.fromkeys(("QuantizeLinear", f"{_MS}QuantizeLinear"), RealForm(lambda n, x: x[0], scale=1)),
    **dict.fromkeys(DEQUANTIZERS, RealForm(lambda n, x: x.real(0, n.int("axis", 1)))),
    "MatMulInteger": RealForm(lambda n, x: x.centred(0, 2, axis=-2) @ x.centred(1, 3)),
    "ConvInteger": RealForm(lambda n, x: op.Conv(x.centred(0, 2), x.centred(1, 3, axis=0), **_settings(n))),
    "QLinearMatMul": RealForm(lambda n, x: x.real(0, axis=-2) @ x.real(3), scale=6),
    **dict.fromkeys(("QLinearConv", f"{_MS}QLinearConv"), RealForm(_conv, scale=6)),
    f"{_MS}QGemm": RealForm(_gemm, scale=7),
    f"{_MS}DynamicQuantizeMatMul": RealForm(_dynamic_matmul),
    f"{_MS}MatMulIntegerToFloat": RealForm(_matmul_to_float),
    f"{_MS}QLinearAdd": RealForm(lambda n, x: x.real(0) + x.real(3), scale=6),
    f"{_MS}QLinearMul": RealForm(lambda n, x: x.real(0) * x.real(3), scale=6),
    f"{_MS}QLinearWhere": RealForm(lambda n, x: op.Where(n.inputs[0], x.real(1), x.real(4)), scale=7),
    f"{_MS}QLinearConcat": RealForm(_concat, scale=0),
    f"{_MS}QLinearSoftmax": RealForm(_softmax, scale=3),
    **{
        f"{_MS}QLinear{name}": RealForm(_unary, scale=3)
        for name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
    },
}
# These have several outputs, all of them floats.
REAL_LAYERS: dict[str, Layer] = {f"{_MS}QAttention": _attention, f"{_MS}DynamicQuantizeLSTM": _dynamic_lstm}

for _operator in (*REAL_FORMS, *REAL_LAYERS):
    SHAPE_RULES.setdefault(_operator, _result_facts if _operator in REAL_FORMS else _layer_facts)
