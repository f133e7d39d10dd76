"""Respelling the valid constructs that onnxruntime or ONNX's checker gets wrong."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.scopes import all_nodes, standard
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.shapes.sequences import drops_the_axis

_SEEN_THROUGH = ("Identity", "Cast")


def avoid_pitfalls(model: ir.Model) -> None:
    nodes = all_nodes(model)
    for node in standard(nodes, "SplitToSequence"):
        if drops_the_axis(Attributes(node, model.opset_imports)):
            node.resize_inputs(1)  # The size can only be 1, and with it ONNX infers a rank that contradicts ours.
    rewrite(model, filter(_is_transposed_times_vector, standard(nodes, "MatMul")), "column", _vector_as_column)


def _is_transposed_times_vector(product: ir.Node) -> bool:
    """onnxruntime fuses a Transpose into the MatMul after it, and then ignores it if the other factor is a vector."""
    matrix, vector = product.inputs
    return vector is not None and facts_of(vector).rank == 1 and _is_transposed(matrix)


def _vector_as_column(n: Call) -> Tensor:
    matrix, vector = n.inputs
    return op.Squeeze(matrix @ op.Unsqueeze(vector, [1]), [-1])


def _is_transposed(value: ir.Value | None) -> bool:
    while value is not None and (producer := value.producer()) is not None:
        if producer.op_type not in _SEEN_THROUGH:
            return producer.op_type == "Transpose"
        value = producer.inputs[0]
    return False
