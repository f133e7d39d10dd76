"""Erasing what no output depends on, down to single outputs of If and Loop nodes."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_autodiff.graph.edit import erase, forget_numbers, rewire
from onnx_autodiff.graph.scopes import is_used, operator_name, reads, subgraphs, walk
from onnx_autodiff.graph.validate import callers_first


def erase_dead_code(model: ir.Model) -> None:
    erase_dead_nodes(model.graph)
    called = {node.op_identifier() for node in walk(model.graph)} if model.functions else set()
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
            _drop_unused_outputs(_drop_idle_carries(node, inner[0]) if operator_name(node) == "Loop" else node, inner)
            for subgraph in inner:
                erase_dead_nodes(subgraph)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


def erase_if_unused(values: Iterable[ir.Value]) -> None:
    """Erase what computed only these values, without a walk over the graph."""
    pending = list(values)
    while pending:
        node = (value := pending.pop()).producer()
        if node is not None and node.graph is not None and not any(map(is_used, node.outputs)):
            pending += reads(node)
            erase(node)
        elif value.is_initializer() and not is_used(value) and not value.is_graph_input():
            forget_numbers(value)


def _drop_idle_carries(loop: ir.Node, body: ir.Graph) -> ir.Node:
    """Those that the body only hands on, and that nothing reads afterwards."""

    def is_idle(index: int) -> bool:
        before, after = body.inputs[2 + index], body.outputs[1 + index]
        copy = after.producer()
        is_handed_on = copy is not None and copy.op_type == "Identity" and list(before.consumers()) == [copy]
        is_read = is_used(loop.outputs[index]) or after.uses() or before.is_graph_output()
        return is_handed_on and not is_read

    idle = [index for index in range(min(len(body.inputs) - 2, len(loop.outputs))) if is_idle(index)]
    for index in reversed(idle):
        body.inputs.pop(2 + index)
        body.outputs.pop(1 + index)
    inputs = [value for index, value in enumerate(loop.inputs) if index - 2 not in idle]
    return rewire(loop, inputs, [v for index, v in enumerate(loop.outputs) if index not in idle]) if idle else loop


def _drop_unused_outputs(node: ir.Node, bodies: list[ir.Graph]) -> None:
    operator = operator_name(node)
    if operator not in ("If", "Loop"):
        return
    # A Loop's other carries stay, and its body returns the condition first.
    first, offset = (len(node.inputs) - 2, 1) if operator == "Loop" else (0, 0)
    unused = [index for index in range(first, len(node.outputs)) if not is_used(node.outputs[index])]
    for index in reversed(unused):
        for body in bodies:
            body.outputs.pop(index + offset)
    if unused:
        rewire(node, node.inputs, [value for index, value in enumerate(node.outputs) if index not in unused])
