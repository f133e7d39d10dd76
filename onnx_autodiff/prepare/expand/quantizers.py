"""DynamicQuantizeLinear, whose scale is differentiable although its integers are not."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.prepare.expand.registry import expansion


@expansion("DynamicQuantizeLinear")
def dynamic_quantize_linear(n: Call) -> list[Tensor]:
    (x,) = n.inputs
    low, high = op.Min(op.ReduceMin(x, keepdims=0), 0), op.Max(op.ReduceMax(x, keepdims=0), 0)
    scale = op.Where(op.Equal(low, high), 1, (high - low) / 255)
    zero = op.Round(op.Clip(-low / scale, 0, 255)).cast(ir.DataType.UINT8)
    return [op.QuantizeLinear(x, scale, zero), scale, zero]
