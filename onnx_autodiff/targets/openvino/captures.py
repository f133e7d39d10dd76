"""Keeping subgraphs from reading the outputs of the graphs around them, which OpenVINO adds to their own outputs."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.edit import copy_value, interpose, reroute
from onnx_autodiff.graph.marks import mark_as_ours
from onnx_autodiff.graph.scopes import all_graphs, name_of


def copy_captured_outputs(model: ir.Model) -> None:
    for graph in all_graphs(model):
        for value in dict.fromkeys(graph.outputs):
            if value.producer() is not None and any(reader.graph is not graph for reader in value.consumers()):
                inner = copy_value(value)
                reroute(value.uses(), inner)
                mark_as_ours(copy := interpose(value, inner, "Identity"), name_of(value))
                copy.name = f"{value.name}/returned"
