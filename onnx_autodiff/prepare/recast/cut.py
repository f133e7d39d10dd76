"""`--input`: an inner value becomes an input."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.edit import copy_value, forget_numbers, replace_output
from onnx_autodiff.graph.scopes import is_used
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.prepare.select import Catalogue


def cut_at(model: ir.Model, selectors: Sequence[str]) -> None:
    """What only led to those values goes, inputs included."""
    graph, catalogue = model.graph, Catalogue(model)
    values = catalogue.in_main_graph("--input", catalogue.select_all("--input", selectors))
    idle = [value for value in graph.inputs if not is_used(value)]
    for value in values:
        if value.is_graph_input() or value.is_graph_output():
            raise UsageError(f"--input '{value.name}' is an input or an output already. Name an inner value.")
        if value.is_initializer():
            forget_numbers(value)
        else:
            replace_output(value, former := copy_value(value))
            former.name = f"{value.name}/computed"
        declare(value, with_names=True, rank_hint=value.shape)
    graph.inputs.extend(values)
    erase_dead_code(model)
    graph.inputs[:] = [value for value in graph.inputs if is_used(value) or value in idle or value in values]
    erase_dead_code(model)
