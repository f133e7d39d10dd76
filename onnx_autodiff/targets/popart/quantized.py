"""Forms of the standard's quantized operators, which compute in floats and round the result."""

from __future__ import annotations

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.dequantized import REAL_FORMS, Operands
from onnx_autodiff.targets.popart.limits import NUMBERS, spelled
from onnx_autodiff.targets.popart.registry import form


@form("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "QuantizeLinear")
def in_floats(n: Call) -> Tensor:
    real_form, x, dtype = REAL_FORMS[n.node.op_type], Operands(n), n.output.dtype
    if dtype not in NUMBERS:
        raise Unsupported(f"it gives {spelled(dtype)}, which an IPU lacks")
    real = real_form.formula(n, x)
    if real_form.scale is None:
        return op.Round(real).cast(dtype)
    axis = n.int("axis", -1)
    levels = op.Round(real / x.spread(real_form.scale, axis, real))
    if n.optional(real_form.scale + 1) is not None:
        levels = levels + x.spread(real_form.scale + 1, axis, real)
    return op.Clip(levels, float(dtype.min), float(dtype.max)).cast(dtype)
