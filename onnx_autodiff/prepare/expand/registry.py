"""The table of expansions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import onnx_ir as ir

from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import Replacement, rewrite
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.edit import detach
from onnx_autodiff.graph.schemas import schema_of
from onnx_autodiff.graph.scopes import all_nodes, operator_name
from onnx_autodiff.graph.tables import registering
from onnx_autodiff.shapes.facts import Facts
from onnx_autodiff.shapes.infer import SHAPE_RULES, Site

Expansion = Callable[[Call], Tensor | Sequence[Tensor | None]]
_Expansion = TypeVar("_Expansion", bound=Expansion)

EXPANSIONS: dict[str, Expansion] = {}

_REFUSAL = "onnx_autodiff.refusal"


def expansion(*operators: str) -> Callable[[_Expansion], _Expansion]:
    """Register how to compute these operators' outputs. It is used only where a gradient must pass.

    For an operator from outside the standard, the expansion also serves as the shape rule.
    """
    for operator in operators:
        SHAPE_RULES.setdefault(operator, _trace)
    return registering(EXPANSIONS, operators)


def expand(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    """Expand `nodes`. One whose expansion declines it stays, and `refusal` says why."""

    def attempt(n: Call) -> Replacement:
        try:
            return EXPANSIONS[operator_name(n.node)](n)
        except Unsupported as error:
            refuse(n.node, str(error))
            return None

    rewrite(model, nodes, "expand", attempt)


def expand_foreign(model: ir.Model, domain: str | None = None) -> None:
    """Spell out the operators from outside the standard, or those of one `domain`, wherever they lie."""

    def is_foreign(node: ir.Node) -> bool:
        # onnxruntime keeps a few operators of its own, such as SimplifiedLayerNormalization, in the standard domain.
        is_own = bool(node.domain) or schema_of(node, model.opset_imports) is None
        return operator_name(node) in EXPANSIONS and is_own and domain in (None, node.domain)

    tried: set[ir.Node] = set()
    while nodes := [node for node in all_nodes(model) if is_foreign(node) and node not in tried]:
        tried.update(nodes)
        expand(model, nodes)


def refuse(node: ir.Node, reason: str) -> None:
    """Record why no gradient can pass `node`, in case one has to."""
    node.meta[_REFUSAL] = reason


def refusal(node: ir.Node) -> str | None:
    reason: str | None = node.meta.get(_REFUSAL)
    return reason


def _trace(n: Site) -> list[Facts] | None:
    is_standard = n.schema is not None and not n.node.domain
    return None if is_standard else traced_facts(n, EXPANSIONS[operator_name(n.node)])


def traced_facts(n: Site, function: Expansion) -> list[Facts]:
    """The facts of what `function` would build for this node."""
    scratch = ir.Graph([], [], nodes=[])
    try:
        with Builder(n.model, scratch).active():
            results = function(Call(n.node, n.model))
    finally:
        detach(scratch)
    listed = [results] if isinstance(results, Tensor) else results
    return [Facts(n.inputs[0].dtype) if result is None else result.facts for result in listed]
