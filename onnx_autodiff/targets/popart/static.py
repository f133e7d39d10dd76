"""Reading what is known before the model runs: every size, and the numbers of constants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import behind, nested, subgraphs
from onnx_autodiff.graph.tensors import Array, read, stored_tensor
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.targets.popart.limits import OPERATORS

DATA_DEPENDENT = "the shape of its result depends on the data"

_AT_IMPORT = "onnx_autodiff.popart.at_import"


def is_static(value: ir.Value) -> bool:
    facts = facts_of(value)
    return facts.kind is Kind.TENSOR and facts.static_shape is not None


def sizes(x: Tensor) -> list[int]:
    if (shape := x.facts.static_shape) is None:
        raise Unsupported(DATA_DEPENDENT)
    return list(shape)


def axis_of(n: Call) -> int:
    """The attribute `axis`, counted from the front of the first input."""
    return n.int("axis") % len(sizes(n.inputs[0]))


def stored(value: ir.Value) -> ir.TensorProtocol | None:
    value = behind(value)
    return None if value.is_graph_input() else stored_tensor(value)


def known(x: Tensor) -> Array | None:
    return None if (tensor := stored(x.value)) is None else read(tensor)


def setting(x: Tensor, what: str) -> list[Any]:
    """The elements of an input that PopART needs at import."""
    if (array := known(x)) is None:
        raise Unsupported(f"it gets its {what} only at run time")
    return list(array.ravel().tolist())


def nested_branches(model: ir.Model) -> Iterator[ir.Graph]:
    """Those of each If inside a body, outermost first. They get outer constants only at run time."""
    bodies = (graph for graph in nested(model.graph) if graph is not model.graph)
    return (branch for body in bodies for node in body if node.op_type == "If" for branch in subgraphs(node))


def is_overread(node: ir.Node) -> bool:
    """Whether the importer reads past this node's data. A single element lies in a buffer with room to spare."""
    tensor = stored_tensor(node.outputs[0]) if node.op_type == "Constant" else None
    return tensor is not None and tensor.dtype == ir.DataType.BOOL and tensor.size > 1


def is_known_at_import(value: ir.Value) -> bool:
    """Whether PopART's own folding, which knows few operators, makes a constant of `value`."""
    if _AT_IMPORT not in value.meta:
        value.meta[_AT_IMPORT] = _folds_at_import(value)
    return bool(value.meta[_AT_IMPORT])


def _folds_at_import(value: ir.Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if _AT_IMPORT in value.meta:
            if not value.meta[_AT_IMPORT]:
                return False
        elif (node := value.producer()) is None:
            if not value.is_initializer():
                return False
        elif node.op_type not in ("Constant", "ConstantOfShape", "Shape"):
            if node.op_type not in OPERATORS or not OPERATORS[node.op_type].folds:
                return False
            pending += (operands := {operand for operand in node.inputs if operand is not None} - seen)
            seen |= operands
    return True
