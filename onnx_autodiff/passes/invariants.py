"""Taking out of a Loop what is the same on every trip."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.edit import graph_of
from onnx_autodiff.graph.randomness import is_random
from onnx_autodiff.graph.scopes import reads


def hoist_invariants(loop: ir.Node, model: ir.Model) -> None:
    """What is moved also runs when there is no trip, so it must not fail then."""
    body = loop.attributes["body"].as_graph()
    varying, invariant = set(body.inputs), []
    for node in body:
        is_returned = any(value.is_graph_output() for value in node.outputs)
        if is_returned or not varying.isdisjoint(reads(node)) or is_random(node, model):
            varying.update(node.outputs)
        else:
            invariant.append(node)
    body.remove(invariant)
    graph_of(loop).insert_before(loop, invariant)
