"""Making the trained tensors of a source its inputs, at its own opset, so that it predicts with a state as it is."""

from __future__ import annotations

import json
from collections.abc import Container, Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.patch import Patch
from onnx_autodiff.edits.stored_weights import store
from onnx_autodiff.graph.edit import forget_numbers, graph_of
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.scopes import input_of, operator_name, value_names, values_by_name, walk
from onnx_autodiff.graph.tensors import Array, shallow_copy, tensor_of
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.prepare.expand.classical import LINEAR_MODELS
from onnx_autodiff.prepare.functions import bind_attributes
from onnx_autodiff.prepare.hoist import hoist_weights

_KEY = "onnx_autodiff.state"
_FORMAT = 1
_OPSET_IF_NONE = 11


def feed_from_state(source: ir.Model, prepared: ir.Model, names: Mapping[str, str], state: Mapping[str, Array]) -> None:
    """`names` has the state's name for each of these tensors of `prepared`. An input takes the state's type."""
    _lift_linear_models(source, prepared, names)
    if not names.keys() <= values_by_name(source.graph).keys():
        source.ir_version = max(source.ir_version, 4)  # The first with initializers that are no inputs
        bind_attributes(source)
        hoist_weights(source)
    values = values_by_name(source.graph)
    for name, key in names.items():
        _feed(source.graph, values[name], key, ir.tensor(np.asarray(state[key])))
    make_names_unique(source)


def record_state(model: ir.Model, fingerprint: str, inputs: list[str], constants: Mapping[str, float]) -> None:
    """Say which states fit `model`: those of this source that hold these inputs, and these values."""
    record = {"format": _FORMAT, "source": fingerprint, "inputs": inputs, "constants": constants}
    model.metadata_props[_KEY] = json.dumps(record)


def _feed(graph: ir.Graph, value: ir.Value, key: str, like: ir.TensorProtocol) -> None:
    fed, dtype = value, tensor_of(value).dtype
    forget_numbers(value)
    if value.is_graph_input():
        graph.inputs.remove(value)
    if (key, like.dtype) != (value.name, dtype):
        fed, value.name = ir.Value(name=key), value.name if value.is_graph_output() else f"{key}/rounded"
        graph.insert_before(graph[0], ir.node("Cast", [fed], {"to": int(dtype)}, outputs=[value]))
    fed.type, fed.shape = ir.TensorType(like.dtype), ir.Shape(like.shape.numpy())
    graph.inputs.append(fed)


def _lift_linear_models(source: ir.Model, prepared: ir.Model, trained: Container[str]) -> None:
    """An attribute cannot be fed. So plain operators compute the scores, and the node hands them on to its labels."""
    lifted = values_by_name(prepared.graph)
    for node in [node for node in walk(source.graph) if operator_name(node) in LINEAR_MODELS]:
        names = [name for part in ("coefficients", "intercepts") if (name := f"{origin_of(node)}.{part}") in lifted]
        if not any(name in trained for name in names):
            continue
        source.opset_imports.setdefault("", _OPSET_IF_NONE)
        coefficients, *intercepts = (store(source, name, shallow_copy(tensor_of(lifted[name]))) for name in names)
        emit, rows = Patch(value_names(source.graph), origin_of(node)), tensor_of(coefficients).shape.numpy()[0]
        x = emit("Cast", input_of(node), to=int(ir.DataType.FLOAT))
        scores = emit("MatMul", x, emit("Transpose", coefficients, perm=[1, 0]))
        node.replace_input_with(0, emit("Add", scores, *intercepts) if intercepts else scores)
        node.attributes.add(ir.AttrFloat32s("coefficients", np.eye(rows).ravel().tolist()))
        node.attributes.add(ir.AttrFloat32s("intercepts", [0.0] * rows))
        graph_of(node).insert_before(node, emit.nodes)
