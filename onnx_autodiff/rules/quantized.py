"""Quantized and packed operators. Most are crossed by `prepare.straight_through`, and need no rule."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import add_up, as_matrix, reshape_like
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.prepare.expand.contrib import MICROSOFT
from onnx_autodiff.prepare.expand.packed import codebook_weight, interleave, weight_planes
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.primitives.wait import wait_for
from onnx_autodiff.rules.registry import Flow, Grads, gradient_rule, no_gradient

_MOST_DEQUANTIZED = 1 << 24  # Elements

no_gradient(
    Flow.QUANTIZED,
    "computes with inputs that are rounded to a few levels",
    *(f"{MICROSOFT}.{name}" for name in ("QuantizeLinear", "MatMulIntegerToFloat")),
    *(f"{MICROSOFT}.DynamicQuantize{name}" for name in ("MatMul", "LSTM")),
)
no_gradient(
    Flow.UNSUPPORTED,
    "is packed for one processor, which onnxruntime does not do if it saves the model at ORT_ENABLE_EXTENDED",
    *(f"{MICROSOFT}.nchwc.{name}" for name in ("Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "Upsample")),
    *(f"{MICROSOFT}.nchwc.Reorder{side}" for side in ("Input", "Output")),
)


@gradient_rule("StraightThrough", domain=PRIVATE_DOMAIN, wrt=[1], structural=[0])
def straight_through(n: Call, g: Tensor) -> Tensor:
    return g


@gradient_rule("MatMulNBits", domain=MICROSOFT, wrt=[0, 5])
def matmul_n_bits(n: Call, g: Tensor) -> Grads:
    """A large weight is dequantized a part at a time."""
    a, bias, rows = n.inputs[0], n.optional(5), as_matrix(g)
    step, sums = max(_MOST_DEQUANTIZED // n.int("K"), 1), list[Tensor]()
    for start in range(0, n.int("N"), step):
        part = range(n.int("N"))[start : start + step]
        own = rows if len(part) == n.int("N") else op.Slice(rows, [part.start], [part.stop], [1])
        terms = [own @ plane for plane in weight_planes(n, part, once=add_up(sums or [g]))]
        sums = [total + term for total, term in zip(sums, terms)] or terms
    return reshape_like(interleave(sums, n.int("K")), a), None if bias is None else sum_to(g, bias)


@gradient_rule("MatMulBnb4", domain=MICROSOFT, wrt=[0])
def matmul_bnb4(n: Call, g: Tensor) -> Tensor:
    a, packed = n.inputs[:2]
    return reshape_like(as_matrix(g) @ codebook_weight(n, wait_for(packed, g)), a)
