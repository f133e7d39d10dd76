"""Respelling the valid constructs that onnxruntime or ONNX's checker gets wrong."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

import onnx_ir as ir

from onnx_autodiff.emit.arrays import shape_of, zeros_like
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.scopes import all_nodes, captures, graphs_in, input_of, made_by, standard, subgraphs
from onnx_autodiff.graph.traits import COPYING
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.shapes.sequences import drops_the_axis

_SOMETIMES_IDLE = COPYING | {"Add", "Sub", "Mul", "Div", "Dropout", "Expand", "Slice", "Transpose"}


def avoid_pitfalls(model: ir.Model) -> None:
    nodes = all_nodes(model)
    prone = standard(nodes, "SplitToSequence", "Cast", "CastLike", "Transpose", "Div", "LayerNormalization")
    for node in standard(prone, "SplitToSequence"):
        if drops_the_axis(Attributes(node, model.opset_imports)):
            node.resize_inputs(1)  # The size can only be 1, and with it ONNX infers a rank that contradicts ours.
    if (casts := standard(prone, "Cast", "CastLike")) and graphs_in(nodes):
        captured = _captured_once_optimized(nodes, model)
        rewrite(model, [node for node in casts if node.outputs[0] in captured], "shield", _kept)
    if standard(prone, "Transpose"):
        rewrite(model, filter(_ends_in_a_vector, standard(nodes, "MatMul")), "column", _vector_as_column)
    rewrite(model, standard(prone, "LayerNormalization"), "bias", _with_a_bias)
    readers = {
        reader for node in standard(prone, "Div") if _is_reciprocal(node) for reader in node.outputs[0].consumers()
    }
    rewrite(
        model, [node for node in standard(nodes, "Mul") if node in readers] if readers else (), "divided", _as_quotient
    )


def _captured_once_optimized(nodes: list[ir.Node], model: ir.Model) -> Container[ir.Value]:
    """What a subgraph may come to read, once onnxruntime has inlined calls and branches and dropped idle nodes."""
    origins: dict[ir.Value, list[ir.Value | None]] = defaultdict(list)
    for node in nodes:
        pairs: list[tuple[ir.Value, ir.Value | None]] = []
        if (callee := model.functions.get(node.op_identifier())) is not None:
            pairs = [*zip(callee.inputs, node.inputs), *zip(node.outputs, callee.outputs)]
        elif node.op_type == "If":
            pairs = [pair for branch in subgraphs(node) for pair in zip(node.outputs, branch.outputs)]
        elif node.op_type in _SOMETIMES_IDLE:
            pairs = [(node.outputs[0], x) for x in node.inputs[:2]]
        for value, origin in pairs:
            origins[value].append(origin)
    captured = (value for graph in graphs_in(nodes) for value in captures(graph))
    return closure(captured, lambda value: filter(None, origins[value]))


def _ends_in_a_vector(product: ir.Node) -> bool:
    """onnxruntime fuses a Transpose into a MatMul, and then ignores it if the other factor is a vector.

    It moves Transposes far to get there, so any product with a vector may be hit.
    """
    matrix, vector = product.inputs
    return bool(matrix and vector and facts_of(vector).rank == 1 and facts_of(matrix).rank != 1)


def _vector_as_column(n: Call) -> Tensor:
    matrix, vector = n.inputs
    return op.Squeeze(matrix @ op.Unsqueeze(vector, [1]), [-1])


def _is_reciprocal(quotient: ir.Node) -> bool:
    one = facts_of(input_of(quotient))
    return one.is_float and one.rank == 0 and one.numbers == [1] and len(quotient.outputs[0].uses()) == 1


def _as_quotient(n: Call) -> Tensor | None:
    """onnxruntime turns `x * (1 / y)` into `x / y`, forgets that this reads `x`, and may then remove `x`."""
    for x, factor in (n.inputs, n.inputs[::-1]):
        if (node := made_by(factor.value, "Div")) and _is_reciprocal(node):
            return x / Tensor(input_of(node, 1))
    return None


def _with_a_bias(n: Call) -> list[Tensor] | None:
    """onnxruntime 1.16 crashes as it loads a LayerNormalization that has more outputs than inputs."""
    if len(n.outputs) <= len(n.inputs):
        return None
    facts = [y.facts for y in n.outputs]
    return op.LayerNormalization.outputs(facts, *n.inputs, zeros_like(n.inputs[1]), **n.node.attributes)


def _kept(cast: Call) -> Tensor:
    """onnxruntime removes a Cast that undoes another, and forgets the subgraphs that read its result."""
    result = cast.inputs[0].cast(cast.output.dtype)
    return op.Reshape.outputs([cast.output.facts], result, shape_of(result), allowzero=1)[0]
