"""Quantized operators. Most are crossed by `prepare.straight_through`, and need no rule."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import as_matrix, reshape_like
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.prepare.expand.contrib import MICROSOFT
from onnx_autodiff.prepare.expand.packed import interleave, weight_planes
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.rules.registry import Flow, Grads, gradient_rule, no_gradient

no_gradient(
    Flow.QUANTIZED,
    "computes with inputs that are rounded to a few levels",
    *(f"{MICROSOFT}.{name}" for name in ("QuantizeLinear", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")),
)


@gradient_rule("StraightThrough", domain=PRIVATE_DOMAIN, wrt=[1], structural=[0])
def straight_through(n: Call, g: Tensor) -> Tensor:
    return g


@gradient_rule("MatMulNBits", domain=MICROSOFT, wrt=[0, 5])
def matmul_n_bits(n: Call, g: Tensor) -> Grads:
    (a, packed), bias, rows = n.inputs[:2], n.optional(5), as_matrix(g)
    parts = [rows @ plane for plane in weight_planes(n, _once_computed(packed, rows))]
    return reshape_like(interleave(parts, n.int("K")), a), None if bias is None else sum_to(g, bias)


def _once_computed(weight: Tensor, g: Tensor) -> Tensor:
    """`weight`, made to wait for `g`. Otherwise onnxruntime would unpack every weight as it loads the model."""
    zero = op.ReduceSum(g[:0], keepdims=0)  # It reads no element, so it is 0 even where `g` is not finite.
    return op.BitwiseOr(weight, zero.cast(weight.dtype))
