"""`--dtype`: every float of a model gets one type."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.edit import graph_of
from onnx_autodiff.graph.marks import RETYPED
from onnx_autodiff.graph.schemas import schema_of
from onnx_autodiff.graph.scopes import all_graphs, all_nodes, defined_in, downstream, operator_name, walk
from onnx_autodiff.graph.tensors import map_tensors, read, stored_tensor
from onnx_autodiff.graph.traits import SHAPE_READERS
from onnx_autodiff.prepare.expand.classical import ML
from onnx_autodiff.prepare.expand.registry import expand_foreign
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.shapes.facts import FLOATS, facts_of

_SINGLE = ir.DataType.FLOAT
_NAMING_A_TYPE = ("to", "dtype", "output_datatype", "stash_type")
# The standard takes these only in float32, and no gradient passes them.
_SINGLE_INPUTS = {"Resize": (2,), "NonMaxSuppression": (0, 1, 3, 4), f"{ML}.ZipMap": (0,)}


def retype(model: ir.Model, dtype: ir.DataType) -> None:
    expand_foreign(model, ML)  # They give float32, whatever they take.
    single = _staying_single(model)
    _replace_types(model, dtype)
    expand_foreign(model)
    _replace_types(model, dtype)
    for node, index in single:
        with Builder(model, graph_of(node)).working_for(node, "retype", before=node):
            node.replace_input_with(index, (x := node.inputs[index]) and Tensor(x).cast(_SINGLE).value)
    refresh_facts(model)
    model.meta[RETYPED] = dtype


def _staying_single(model: ir.Model) -> list[tuple[ir.Node, int]]:
    """Also the sizes that are worked out in floats: 5 times 1.4 is 7 in float32, and just below it in float64."""
    nodes = [node for node in walk(model.graph) if node.op_type not in SHAPE_READERS]
    varying = downstream((value for graph in all_graphs(model) for value in graph.inputs), nodes)
    sizes = [
        (_rounding_before(node), 0)
        for node in nodes
        if node.op_type == "Cast" and facts_of(node.outputs[0]).dtype.is_integer() and node.inputs[0] not in varying
        if (x := node.inputs[0]) is not None and facts_of(x).dtype == _SINGLE
    ]
    settings = ((node, _SINGLE_INPUTS.get(operator_name(node), ())) for node in all_nodes(model))
    return [*sizes, *((node, index) for node, indices in settings for index in indices if index < len(node.inputs))]


def _rounding_before(cast: ir.Node) -> ir.Node:
    node = cast.inputs[0].producer() if cast.inputs[0] else None
    return node if node and node.op_type in ("Floor", "Ceil") and len(node.outputs[0].uses()) == 1 else cast


def _replace_types(model: ir.Model, dtype: ir.DataType) -> None:
    def converted(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype not in FLOATS or tensor.dtype == dtype:
            return tensor
        return ir.tensor(read(tensor).astype(dtype.numpy()), name=tensor.name)

    for node in all_nodes(model):
        attributes, schema = node.attributes, schema_of(node, model.opset_imports)
        if operator_name(node) == "Constant" and (tensor := stored_tensor(node.outputs[0])) and tensor.dtype in FLOATS:
            attributes.clear()
            attributes.add(ir.AttrTensor("value", tensor))
        elif operator_name(node) == "ConstantOfShape":
            attributes.setdefault("value", ir.AttrTensor("value", ir.tensor(np.zeros(1, np.float32))))
        elif "type" in attributes and operator_name(node) == "Optional":
            attributes.add(ir.AttrTypeProto("type", ir.TypeAndShape(_with(attributes["type"].value.type, dtype), None)))
        for name in _NAMING_A_TYPE:
            if schema is not None and name in schema.attributes and facts_of(node.outputs[0]).is_float:
                attributes.add(ir.AttrInt64(name, dtype))
    map_tensors(model, converted)
    for value in (value for graph in all_graphs(model) for value in defined_in(graph) if value.type is not None):
        value.type = _with(value.type, dtype)
    refresh_facts(model)


def _with(declared: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol | None:
    if isinstance(declared, ir.SequenceType | ir.OptionalType) and (inner := _with(declared.elem_type, dtype)):
        return type(declared)(inner)
    return ir.TensorType(dtype) if isinstance(declared, ir.TensorType) and declared.dtype in FLOATS else declared
