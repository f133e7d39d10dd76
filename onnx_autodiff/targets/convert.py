"""The one driver that takes a neutral graph to a target."""

from __future__ import annotations

from collections.abc import Container, Sequence

import onnx_ir as ir

from onnx_autodiff.graph.marks import GRADIENT_OF, RETYPED
from onnx_autodiff.graph.scopes import all_nodes
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.targets.doubles import lacking_double_kernels, with_double_forms
from onnx_autodiff.targets.equal_sizes import check_equal_sizes
from onnx_autodiff.targets.target import Only, Pass, Target, TargetError


def convert(model: ir.Model, target: Target, added: Container[str] = ()) -> None:
    """Make `model` ready to save, or refuse it. `added` names the new inputs and outputs."""
    check_equal_sizes(model, added)
    erase_dead_code(model)
    outputs, present = list(model.graph.outputs), {node.op_type for node in all_nodes(model)}

    def run(passes: Sequence[Pass | Only]) -> None:
        for step in passes:
            if not isinstance(step, Only):
                step(model)
            elif not present.isdisjoint(step.operators):
                step.run(model)

    run(target.before)
    target.lower(model, with_double_forms(model, target.forms))
    if RETYPED in model.meta:
        erase_dead_code(model)
        if found := lacking_double_kernels(model):
            raise TargetError(found, "float64")
    run(target.after)
    for value in (*outputs, *model.graph.outputs):
        value.meta.pop(GRADIENT_OF, None)
    if target.violations is not None and (violations := target.violations(model)):
        raise TargetError(violations, target.title)
