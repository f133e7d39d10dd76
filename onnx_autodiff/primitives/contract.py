"""Contract, the gradient of a weight matrix: a sum of outer products."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import as_matrix
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.registry import lowering, primitive


def contract(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """`result[k, n]` is the sum of `a[..., k] * b[..., n]` over all the leading axes."""
    if current_builder().is_in_main_graph:  # No loop will gather it into one product over all its trips.
        return _one_gemm(a, b)
    return primitive("Contract", a, b, like=like)


@lowering("Contract")
def _lowered(n: Call) -> Tensor:
    return _one_gemm(*n.inputs[:2])


def _one_gemm(a: Tensor, b: Tensor) -> Tensor:
    return op.Gemm(as_matrix(a), as_matrix(b), transA=1)
