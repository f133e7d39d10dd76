"""The steps of preparation, in their order."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.graph.scopes import CONTROL_FLOW, defined_in, nested, operator_name, subgraphs, walk
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.prepare import dequantized, expand  # noqa: F401 (they also tell the shapes of fused operators)
from onnx_autodiff.prepare.attribute_weights import lift_attribute_weights
from onnx_autodiff.prepare.checks import check_facts
from onnx_autodiff.prepare.functions import bind_attributes, settle_facts
from onnx_autodiff.prepare.hoist import hoist_weights
from onnx_autodiff.prepare.opset import upgrade
from onnx_autodiff.prepare.sizes import fix_sizes
from onnx_autodiff.shapes.facts import Facts, facts_of, of_type, set_facts
from onnx_autodiff.shapes.infer import infer_graph, infer_model


def prepared_copy(source: ModelLike, dims: Iterable[str] = (), input_shapes: Iterable[str] = ()) -> ir.Model:
    """A copy that computes the same, with a recent opset, unique names, all weights in the main graph, and facts."""
    return prepare_in_place(working_copy(source), dims, input_shapes)


def prepare_in_place(model: ir.Model, dims: Iterable[str] = (), input_shapes: Iterable[str] = ()) -> ir.Model:
    fix_sizes(model.graph, dims, input_shapes)
    bind_attributes(model)
    hoist_weights(model)
    make_names_unique(model)
    if upgrade(model):
        make_names_unique(model)
    refresh_facts(model)
    check_facts(model)
    if lift_attribute_weights(model):
        refresh_facts(model)
    return model


def raised_copy(written: ir.Model) -> ir.Model:
    """A copy of a written model with the same names, and with facts. Shape rules hold only at the working opset."""
    make_names_unique(written)
    upgrade(raised := copy_model(written))
    make_names_unique(raised)
    refresh_facts(raised)
    return raised


def add_facts(written: ir.Model) -> None:
    """To a written model, which keeps its own opset."""
    raised = raised_copy(written)
    known = {value.name: facts_of(value) for graph in nested(raised.graph) for value in defined_in(graph)}
    for value in (value for graph in nested(written.graph) for value in defined_in(graph)):
        set_facts(value, known.get(value.name) or Facts(ir.DataType.UNDEFINED))


def refresh_facts(model: ir.Model) -> None:
    infer_model(model)
    _infer_foreign_bodies(model.graph, model)
    settle_facts(model)


def _infer_foreign_bodies(graph: ir.Graph, model: ir.Model) -> None:
    """An operator that nobody knows may hold subgraphs, as BeamSearch does. Only the file tells what they take."""
    for node in walk(graph):
        for body in () if operator_name(node) in CONTROL_FLOW else subgraphs(node):
            types = (value.type or ir.TensorType(ir.DataType.FLOAT) for value in body.inputs)
            infer_graph(body, list(map(of_type, types)), model)
        if (function := model.functions.get(node.op_identifier())) is not None:
            _infer_foreign_bodies(function.graph, model)
