"""Erasing what no output depends on, down to single outputs of If and Loop nodes."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.edit import erase, rewire
from onnx_autodiff.graph.scopes import is_used, operator_name, subgraphs, walk
from onnx_autodiff.graph.validate import callers_first


def erase_dead_code(model: ir.Model) -> None:
    erase_dead_nodes(model.graph)
    called = {node.op_identifier() for node in walk(model.graph)}
    for function in callers_first(model):
        if function.identifier() in called:
            erase_dead_nodes(function.graph)
            called |= {node.op_identifier() for node in walk(function)}
        else:
            del model.functions[function.identifier()]


def erase_dead_nodes(graph: ir.Graph) -> None:
    for node in reversed(list(graph)):
        if not any(map(is_used, node.outputs)):
            erase(node)
        elif inner := subgraphs(node):
            _drop_unused_outputs(node, inner)
            for subgraph in inner:
                erase_dead_nodes(subgraph)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


def _drop_unused_outputs(node: ir.Node, bodies: list[ir.Graph]) -> None:
    operator = operator_name(node)
    if operator not in ("If", "Loop"):
        return
    # A Loop's carries stay, and its body returns the condition first.
    first, offset = (len(node.inputs) - 2, 1) if operator == "Loop" else (0, 0)
    unused = [index for index in range(first, len(node.outputs)) if not is_used(node.outputs[index])]
    for index in reversed(unused):
        for body in bodies:
            body.outputs.pop(index + offset)
    if unused:
        rewire(node, node.inputs, [value for index, value in enumerate(node.outputs) if index not in unused])
