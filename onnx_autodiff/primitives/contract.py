"""Contract, the gradient of a weight matrix: a sum of outer products."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import as_matrix
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.registry import lowering, primitive


def contract(a: Tensor, b: Tensor, like: Tensor, *, columns: bool = False) -> Tensor:
    """`result[k, n]` sums `a[..., k] * b[..., n]` over the leading axes, or `a[k, j] * b[n, j]` over the `columns`."""
    if current_builder().is_in_main_graph:  # No loop will gather it into one product over all its trips.
        return _one_gemm(a, b, columns)
    return primitive("Contract", a, b, like=like, columns=int(columns))


@lowering("Contract")
def _lowered(n: Call) -> Tensor:
    return _one_gemm(n.inputs[0], n.inputs[1], bool(n.int("columns")))


def _one_gemm(a: Tensor, b: Tensor, columns: bool) -> Tensor:
    return op.Gemm(a, b, transB=1) if columns else op.Gemm(as_matrix(a), as_matrix(b), transA=1)
