"""Writing a model for an opset before the working one.

Forms first say each node in what that opset has, still in the working opset's spelling. Then each node is respelled.
ONNX's own converter drops functions, and changes results on the way down.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import Replacement
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.schemas import is_opset_chosen, written_opset
from onnx_autodiff.graph.scopes import CONTROL_FLOW, all_nodes, graphs_in, roots
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.identities import remove_identities
from onnx_autodiff.prepare.expand.registry import EXPANSIONS
from onnx_autodiff.primitives.registry import Form, Forms, lower_primitives
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.opsets import elementwise, layout, norms, reductions, scatters  # noqa: F401 (the forms)
from onnx_autodiff.targets.opsets.registry import forms_for
from onnx_autodiff.targets.opsets.respell import Spelling, respell, spelled
from onnx_autodiff.targets.target import TargetError, blockers_at

# Element types are numbered in the order in which they came. Each entry is the first that an IR version brought.
_IR_VERSION_FROM = {"FLOAT8E4M3FN": 9, "UINT4": 10, "FLOAT4E2M1": 11, "FLOAT8E8M0": 12, "UINT2": 13, "FLOAT6E2M3": 14}
_WITH_FUNCTIONS, _WITH_OVERLOADS = 8, 10


__all__ = ["forms_for", "lower_opset", "lower_with_opset_forms"]


def lower_with_opset_forms(model: ir.Model, forms: Forms) -> bool:
    """Lower the primitives, and what the written opset lacks. A target's own forms come first."""
    expansions = {operator: [_expanded] for operator in EXPANSIONS.keys() - CONTROL_FLOW if "." not in operator}
    merged: dict[str, list[Form]] = defaultdict(list)
    for table in (forms, forms_for(written_opset(model)), expansions):
        for operator, more in table.items():
            merged[operator] += more
    return lower_primitives(model, dict(merged))


def lower_opset(model: ir.Model) -> None:
    """Unless the user chose the opset, a model that it cannot hold gets the first one that can."""
    # Passes have added nodes since the primitives were lowered.
    if written_opset(model) < model.opset_imports[""] and lower_with_opset_forms(model, {}):
        erase_dead_code(model)
    remove_identities(model)
    nodes, opset = all_nodes(model), written_opset(model)
    spellings, misfits = _spellings(nodes, model, opset)
    left = list(misfits)
    while left:
        opset += 1
        left = list(_spellings(left, model, opset)[1])
    if misfits and is_opset_chosen(model):
        blockers = blockers_at(misfits, model, f"Give --opset {opset} or later")
        raise TargetError(blockers, f"opset {written_opset(model)}")
    for node, spelling in (_spellings(nodes, model, opset)[0] if misfits else spellings).items():
        respell(node, spelling)
    _relabel(model, opset, nodes)


def _relabel(model: ir.Model, opset: int, nodes: list[ir.Node]) -> None:
    """Declare the opset, only the domains in use, and the lowest IR version that holds the model."""
    used = {"", *(node.domain for node in nodes)}
    for root in roots(model):
        root.opset_imports[""] = opset
        for domain in root.opset_imports.keys() - used:
            del root.opset_imports[domain]
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    given = [v for graph in (model.graph, *graphs_in(nodes)) for v in (*graph.inputs, *graph.initializers.values())]
    newest = max((facts_of(value).dtype for value in given), default=0)
    model.ir_version = max(
        [
            onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True),
            *(_WITH_OVERLOADS if function.overload else _WITH_FUNCTIONS for function in model.functions.values()),
            *(version for name, version in _IR_VERSION_FROM.items() if newest >= ir.DataType[name]),
        ]
    )


def _expanded(n: Call) -> Replacement:
    model = current_builder().model
    with contextlib.suppress(Unsupported):
        if _spellings([n.node], model, written_opset(model))[1]:
            return EXPANSIONS[n.node.op_type](n)
    return None


def _spellings(
    nodes: Iterable[ir.Node], model: ir.Model, opset: int
) -> tuple[dict[ir.Node, Spelling], dict[ir.Node, str]]:
    """The nodes that must change, and those that the opset cannot say, with the reason."""
    spellings, misfits = {}, {}
    for node in nodes if opset < model.opset_imports[""] else ():
        try:
            if not node.domain and (spelling := spelled(node, model, opset)) is not None:
                spellings[node] = spelling
        except Unsupported as error:
            misfits[node] = str(error)
    return spellings, misfits
