"""Which nodes tell two computed floats apart.

onnxruntime fuses a copy of a computation in its own way, and so may round it otherwise. `x == max(x)` then holds
nowhere if `x` is computed again and the maximum is not. So the result of such a node is kept.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.shapes.facts import facts_of

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def may_tie(node: ir.Node) -> bool:
    def is_computed_here(value: ir.Value) -> bool:
        maker = value.producer()
        return maker is not None and maker.graph is node.graph and maker.op_type != "Constant"

    return operator_name(node) in _COMPARISONS and all(
        value is not None and facts_of(value).is_float and is_computed_here(value) for value in node.inputs
    )
