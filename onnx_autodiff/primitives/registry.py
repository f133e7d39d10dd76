"""The table of lowerings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from onnx_autodiff.emit.arrays import shape_of
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import Replacement, rewrite
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.graph.scopes import all_nodes, operator_name, walk
from onnx_autodiff.graph.tables import registering
from onnx_autodiff.shapes.facts import Facts
from onnx_autodiff.shapes.infer import SHAPE_RULES, ShapeRule, Site
from onnx_autodiff.shapes.layout import as_shape

Form = Callable[[Call], Replacement]
Forms = Mapping[str, Sequence[Form]]  # By operator
Lowering = Callable[[Call], Tensor | None]
_Lowering = TypeVar("_Lowering", bound=Lowering)

GENERAL: dict[str, Lowering] = {}
GUARDED: dict[str, list[Lowering]] = defaultdict(list)


def private(op_type: str, *inputs: Tensor | None, facts: Facts | None = None, **attributes: Any) -> Tensor:
    """A node of our own domain. Without `facts`, its shape rule gives them."""
    values, outputs = [None if x is None else x.value for x in inputs], 1 if facts is None else [facts]
    return Tensor(current_builder().emit(op_type, values, attributes, domain=PRIVATE_DOMAIN, outputs=outputs)[0])


def primitive(op_type: str, *inputs: Tensor, like: Tensor, **attributes: Any) -> Tensor:
    """A primitive with the type of its first input and the shape of `like`, which becomes its last input."""
    return private(op_type, *inputs, shape_of(like), facts=inputs[0].facts.shaped(like.shape), **attributes)


def declare_copy(op_type: str, rule: ShapeRule) -> str:
    """Register a primitive that is lowered to its first input. Returns its full name."""
    operator = f"{PRIVATE_DOMAIN}.{op_type}"
    SHAPE_RULES[operator], GENERAL[op_type] = rule, lambda n: n.inputs[0]
    return operator


def lowering(op_type: str) -> Callable[[_Lowering], _Lowering]:
    """Register the form that works for every shape."""
    SHAPE_RULES.setdefault(f"{PRIVATE_DOMAIN}.{op_type}", _shaped_by_last_input)
    return registering(GENERAL, [op_type])


def guarded_lowering(op_type: str) -> Callable[[_Lowering], _Lowering]:
    """Register a faster form, which returns None where it does not apply. The first that applies is used."""

    def register(function: _Lowering) -> _Lowering:
        GUARDED[op_type].append(function)
        return function

    return register


def lower_primitives(model: ir.Model, forms: Forms | None = None) -> bool:
    """Also apply a target's `forms`. What they write is lowered in turn. Returns whether anything was written."""
    operators = {operator.rpartition(".")[2] for operator in forms or ()} | GENERAL.keys()

    def lower(nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return rewrite(
            model, [node for node in nodes if node.op_type in operators], "grad", lambda n: lowered(n, forms)
        )

    new = first = lower(all_nodes(model))
    while new:
        new = lower(walk(new))
    return bool(first)


def lowered(n: Call, forms: Forms | None = None) -> Replacement:
    """By the first form that applies. A primitive always has one."""
    own = (forms or {}).get(operator_name(n.node), ())
    shared = (*GUARDED[n.node.op_type], GENERAL[n.node.op_type]) if n.node.domain == PRIVATE_DOMAIN else ()
    return next((result for form in (*own, *shared) if (result := form(n)) is not None), None)


def _shaped_by_last_input(n: Site) -> Facts:
    return n.inputs[0].shaped(as_shape(n.inputs[-1]))
