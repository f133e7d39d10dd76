"""Replacing calls by the bodies of their functions."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import inline
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.scopes import walk
from onnx_autodiff.prepare.pipeline import refresh_facts


def inline_calls(model: ir.Model, keeps: Callable[[ir.Node], object]) -> None:
    """Inline every call but those that `keeps` holds of."""

    def body(n: Call) -> list[Tensor]:
        return inline(model.functions[n.node.op_identifier()].graph, n.inputs)

    if model.functions:
        while calls := [n for n in walk(model.graph) if n.op_identifier() in model.functions and not keeps(n)]:
            rewrite(model, calls, "call", body)
        refresh_facts(model)
