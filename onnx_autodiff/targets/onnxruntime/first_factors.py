"""Sparing onnxruntime the products with `transA` that it is slow at, as a weight's gradient is.

It transposes that factor again for every 128 columns of the other, and takes a narrow one at the cost of a wide one.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, reshape, shape_of
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.edit import graph_of
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import all_nodes, input_of, standard
from onnx_autodiff.graph.tensors import stored_tensor

_WIDE, _NARROW, _MOST_ROWS_FOR_A_COLUMN = 384, 16, 4


def transpose_first_factors(model: ir.Model) -> None:
    products = [node for node in standard(all_nodes(model), "Gemm") if is_ours(node) and len(node.inputs) == 2]
    products = [node for node in products if node.attributes.get_int("transA", 0)]
    for loop in standard(all_nodes(model), "Loop") if products else ():
        body = loop.attributes["body"].as_graph()
        for node in (node for node in products if node.graph is body and input_of(node).graph is not body):
            with Builder(model, graph_of(loop)).working_for(node, "grad", before=loop):  # Once, for all trips
                node.replace_input_with(0, op.Transpose(Tensor(input_of(node)), perm=[1, 0]).value)
            del node.attributes["transA"]
    rewrite(model, [node for node in products if "transA" in node.attributes], "grad", _without_trans_a)


def _without_trans_a(n: Call) -> Tensor | None:
    (a, b), shape = n.inputs, n.output.facts.static_shape
    if shape is None or n.int("transB") or n.float("alpha") != 1 or a.dtype != ir.DataType.FLOAT:
        return None
    rows, columns = shape
    if columns <= _NARROW and rows >= _WIDE:
        return _transposed(op.Gemm(b, a, transA=1))
    is_large = min(shape) >= _WIDE and rows <= _MOST_ROWS_FOR_A_COLUMN * columns
    return op.Gemm(_transposed(a), b) if is_large and stored_tensor(a.value) is None else None


def _transposed(x: Tensor) -> Tensor:
    """onnxruntime would fuse a Transpose of two axes back into the product."""
    return reshape(op.Transpose(reshape(x, 1, shape_of(x)), perm=[0, 2, 1]), dim(x, 1), dim(x, 0))
