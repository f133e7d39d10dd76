"""Storing a quantized weight transposed, where it is only ever read so.

onnxruntime does the same for the forward pass as it loads a model, but would keep the original for the backward pass.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import add_initializer
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.attributes import permutation
from onnx_autodiff.graph.scopes import all_nodes, operator_name, producer_of
from onnx_autodiff.graph.tensors import read, tensor_of


def store_levels_transposed(model: ir.Model) -> None:
    """Leaves the original for the removal of dead code."""
    transposed: dict[ir.Node, Tensor] = {}
    for levels in list(model.graph.initializers.values()):
        if transposes := _only_readers(levels):
            transposed |= dict.fromkeys(transposes, _store_transposed(levels, model.graph))

    def dequantized(n: Call) -> Tensor:
        node = producer_of(n.inputs[0].value)
        old = Call(node, model)
        parameters = (op.Transpose(x) if old.int("block_size") else x for x in old.inputs[1:])
        return op.DequantizeLinear(transposed[n.node], *parameters, **{**node.attributes, "axis": ~old.int("axis") % 2})

    rewrite(model, [node for node in all_nodes(model) if node in transposed], "transposed", dequantized)


def _only_readers(levels: ir.Value) -> list[ir.Node]:
    """The Transposes that read a matrix once it is dequantized, or none if anything else reads it."""
    if levels.const_value is None or levels.const_value.shape.rank() != 2 or levels.is_graph_input():
        return []
    if any(operator_name(node) != "DequantizeLinear" or index for node, index in levels.uses()):
        return []
    floats = [node.outputs[0] for node in levels.consumers()]
    readers = [node for value in floats for node in value.consumers()]
    is_returned = any(value.is_graph_output() for value in (levels, *floats))
    return readers if not is_returned and all(map(swaps_axes, readers)) else []


def swaps_axes(node: ir.Node) -> bool:
    return operator_name(node) == "Transpose" and permutation(node, 2) == [1, 0]


def _store_transposed(levels: ir.Value, graph: ir.Graph) -> Tensor:
    old, name = tensor_of(levels), f"{levels.name}/transposed"
    new = ir.LazyTensor(lambda: ir.tensor(read(old).T.copy()), old.dtype, ir.Shape(old.shape.numpy()[::-1]), name=name)
    return add_initializer(graph, name, new)
