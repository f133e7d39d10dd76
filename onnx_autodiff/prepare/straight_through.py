"""`--straight-through`: giving the integers behind each quantizer float twins, which carry their gradient.

The source's nodes stay and compute every value, so its results do not change. Of the twins' formulas only what the
backward pass reads survives. Integers that get no twin still lead back to their quantizer, which is then refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Container

import onnx_ir as ir

from onnx_autodiff.emit.builder import Builder, current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Operator, Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.edit import copy_value, graph_of, replace_output
from onnx_autodiff.graph.marks import is_ours, mark_as_ours
from onnx_autodiff.graph.scopes import all_graphs, all_nodes, is_used, operator_name, producer_of
from onnx_autodiff.graph.traits import CASTS, EVERY, MOVING
from onnx_autodiff.prepare.dequantized import FLOAT, REAL_FORMS, REAL_LAYERS, Operands
from onnx_autodiff.prepare.expand.registry import refuse
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.primitives.straight_through import straight_through

# The operators that treat integers as they do floats, each with the inputs that hold data.
_DATA_INPUTS: dict[str, Container[int]] = {
    **dict.fromkeys(MOVING - CASTS, (0,)),
    **dict.fromkeys(("MaxPool", "ReduceMax", "ReduceMin", "ReduceSum", "Resize", "Relu", "Neg", "Abs"), (0,)),
    **dict.fromkeys(("Concat", "Max", "Min", "Clip", "Add", "Sub", "Mul", "MatMul"), EVERY),
    "Pad": (0, 2),
    "Where": (1, 2),
}
_LOST = "its integers pass an operator, or enter or leave a subgraph, where --straight-through cannot follow them"


def pass_straight_through(model: ir.Model) -> None:
    twins: dict[ir.Value, Tensor] = {}
    following = {node: after for graph in all_graphs(model) for node, after in itertools.pairwise(graph)}
    for node in all_nodes(model):
        with Builder(model, graph_of(node)).working_for(node, "straight_through", before=following.get(node)):
            try:
                _cross(Call(node, model), twins)
            except Unsupported as error:
                refuse(node, str(error))
    refresh_facts(model)


def _cross(n: Call, twins: dict[ir.Value, Tensor]) -> None:
    operator, x = operator_name(n.node), Operands(n, twins)
    reads_twin = any(value in twins for value in n.node.inputs)
    if operator in ("Round", "Sign") and not is_ours(n.node):
        _differentiate_as(n.output, n.inputs[0])
    elif operator == "DynamicQuantizeLinear" and n.node.outputs[0].uses():
        _dynamic(n, twins)
    elif operator in REAL_FORMS and (reads_twin or n.node.op_type != "DequantizeLinear"):
        _adopt(n.output, _surrogate(n, x), twins)
    elif operator in REAL_LAYERS:
        for y, real in zip(n.outputs, REAL_LAYERS[operator](n, x)):
            if real is not None and is_used(y.value):
                _adopt(y, real, twins)
    elif operator in CASTS and n.inputs[0].value in twins and n.output.dtype != ir.DataType.BOOL:
        _adopt(n.output, x[0], twins)
    elif operator in _DATA_INPUTS and reads_twin:
        inputs = [
            None if value is None else x[index] if index in _DATA_INPUTS[operator] else Tensor(value)
            for index, value in enumerate(n.node.inputs)
        ]
        outputs = n.outputs if operator == "Split" else [n.output]
        for y, surrogate in zip(outputs, Operator(operator).outputs(len(outputs), *inputs, **n.node.attributes)):
            _adopt(y, surrogate, twins)


def _surrogate(n: Call, x: Operands) -> Tensor:
    form = REAL_FORMS[operator_name(n.node)]
    real = form.formula(n, x)
    if form.scale is None or n.optional(form.scale) is None:
        return real
    refuse(n.node, _LOST)
    axis, rounds = n.int("axis", 1) if n.node.op_type == "QuantizeLinear" else -1, n.output.dtype.is_integer()
    return x.quantized(real, form.scale, axis, lambda y: straight_through(op.Round(y), y) if rounds else y)


def _dynamic(n: Call, twins: dict[ir.Value, Tensor]) -> None:
    """The range is fitted to the input, so nothing is clipped. As in PyTorch, the fitting itself has no gradient."""
    x, (y, scale, zero) = n.inputs[0], n.outputs
    refuse(n.node, _LOST)
    _differentiate_as(scale, None)
    twins[zero.value] = straight_through(zero.cast(FLOAT))
    _adopt(y, x / scale + twins[zero.value], twins)


def _adopt(y: Tensor, surrogate: Tensor, twins: dict[ir.Value, Tensor]) -> None:
    if y.facts.is_float:
        _differentiate_as(y, surrogate.cast(y.dtype))
    elif y.dtype != ir.DataType.STRING:
        twins[y.value] = straight_through(y.cast(FLOAT), surrogate)


def _differentiate_as(y: Tensor, surrogate: Tensor | None) -> None:
    """`y` stays the same value, since options may name it, but its producer now writes a new one."""
    node, exact = producer_of(y.value), copy_value(y.value)
    replace_output(y.value, exact)
    result = straight_through(Tensor(exact), surrogate)
    link = ir.Node("", "Identity", [result.value], outputs=[y.value], name=y.value.name)
    mark_as_ours(link, node)
    current_builder().place([link])
