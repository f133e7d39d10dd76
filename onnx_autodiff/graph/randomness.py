"""Which nodes draw random numbers. Running such a node again gives other results, so none is merged or repeated."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.scopes import operator_name, run_by
from onnx_autodiff.graph.tensors import read, stored_tensor

_GENERATORS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def is_random(node: ir.Node, model: ir.Model) -> bool:
    """Whether `node` may draw, itself or through a subgraph or a function."""
    return any(map(draws, run_by(node, model)))


def draws(node: ir.Node) -> bool:
    if operator_name(node) != "Dropout":
        return operator_name(node) in _GENERATORS
    training = node.inputs[2] if len(node.inputs) > 2 else None
    if training is None:
        return False
    stored = None if training.is_graph_input() else stored_tensor(training)
    return stored is None or bool(read(stored).any())
