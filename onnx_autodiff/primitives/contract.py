"""Contract, the gradient of a weight matrix: a sum of outer products."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import as_matrix
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.registry import lowering, primitive


def contract(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """`result[k, n]` is the sum of `a[..., k] * b[..., n]` over all the leading axes."""
    return primitive("Contract", a, b, like=like)


@lowering("Contract")
def _one_gemm(n: Call) -> Tensor:
    a, b, _ = n.inputs
    return op.Gemm(as_matrix(a), as_matrix(b), transA=1)
