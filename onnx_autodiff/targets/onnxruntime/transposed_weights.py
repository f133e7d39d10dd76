"""Multiplying by a stored matrix where it lies, as an output layer that is tied to an embedding must.

onnxruntime would fold its Transpose into a second copy as it loads the model.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import times_transposed
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.scopes import all_nodes, behind, standard
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.targets.onnxruntime.transposed_levels import swaps_axes


def read_weights_in_place(model: ir.Model) -> None:
    """Leaves each Transpose for the removal of dead code."""
    products = standard(all_nodes(model), "MatMul", "Gemm")
    rewrite(model, [node for node in products if any(map(_untransposed, node.inputs[:2]))], "in_place", _as_gemm)


def _as_gemm(n: Call) -> Tensor | None:
    a, b = n.inputs[:2]
    left, right = _untransposed(a.value), _untransposed(b.value)
    if n.node.op_type == "Gemm" or a.rank == b.rank == 2:
        flips = {"transA": n.int("transA", 0) ^ bool(left), "transB": n.int("transB", 0) ^ bool(right)}
        factors = Tensor(left or a.value), Tensor(right or b.value)
        return op.Gemm(*factors, *n.inputs[2:], **{**n.node.attributes, **flips})
    return None if right is None else times_transposed(a, Tensor(right))


def _untransposed(value: ir.Value | None) -> ir.Value | None:
    """The stored float matrix of which `value` is the transpose."""
    node = None if value is None else behind(value).producer()
    if node is None or not swaps_axes(node) or node.inputs[0] is None:
        return None
    tensor = stored_tensor(weight := behind(node.inputs[0]))
    return weight if tensor is not None and tensor.shape.rank() == 2 and tensor.dtype.is_floating_point() else None
