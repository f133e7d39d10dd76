"""Removing the Identity nodes that rewriting leaves behind."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.edit import erase, orphan, redirect, replace_output
from onnx_autodiff.graph.names import ORIGIN
from onnx_autodiff.graph.scopes import all_nodes, operator_name


def remove_identities(model: ir.Model) -> None:
    for node in all_nodes(model):
        if operator_name(node) == "Identity" and ORIGIN in node.metadata_props:
            _remove(node)


def _remove(node: ir.Node) -> None:
    (source,), (result,) = node.inputs, node.outputs
    assert source is not None
    producer = source.producer()
    # The result may be a graph's output, or carry a name of the source's, so it is the one to keep.
    if producer and producer.graph is node.graph and ORIGIN in producer.metadata_props and not source.is_graph_output():
        erase(node)
        redirect(source, orphan(result))
        replace_output(producer, source, result)
    elif not result.is_graph_output():
        redirect(result, source)
        erase(node)
