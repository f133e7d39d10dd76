"""Finding where a model tells its examples apart by their places, as by adding a table of positions.

Each result still depends on one example alone, and yet the examples cannot be shuffled.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnx_autodiff.graph.scopes import behind, made_by, operator_name, reads, walk
from onnx_autodiff.graph.tensors import read, stored_tensor
from onnx_autodiff.graph.traits import COPYING, ELEMENTWISE, SHAPE_READERS
from onnx_autodiff.independence.indexing import other_columns
from onnx_autodiff.independence.layout import Along, Layout, Mixed, Site
from onnx_autodiff.prepare.constants import Numbers
from onnx_autodiff.shapes.dims import Dim, unknowns_in
from onnx_autodiff.shapes.facts import facts_of


def placed(model: ir.Model, batch: Dim, layouts: Mapping[ir.Value, Layout]) -> Iterator[Mixed]:
    """Each node that combines the examples with a shared value which has a row of its own for each of them."""
    unknowns = unknowns_in([batch])

    def has_own_rows(value: ir.Value) -> bool:
        if (node := made_by(value, "Range", "Slice")) is None:
            return False
        table = stored_tensor(behind(value, ("Slice", "Identity")))
        is_numbered = node.op_type == "Range" or (
            table is not None and table.size > 1 and not Numbers.of(table).is_uniform
        )
        return is_numbered and bool(unknowns & unknowns_in(facts_of(value).shape or ()))

    nodes = list(walk(model.graph))
    shared = [node for node in nodes if layouts.get(node.outputs[0]) is None and node.op_type not in SHAPE_READERS]
    numbered: set[ir.Value] = set()
    for node in shared:
        columns = other_columns(Site(node, model, batch, {})) if operator_name(node) == "ScatterND" else None
        sources = reads(node) if columns is None else [node.inputs[0], *columns, node.inputs[2]]
        numbered.update(node.outputs if has_own_rows(node.outputs[0]) or not numbered.isdisjoint(sources) else ())
    for node in nodes:
        layout, rank = layouts.get(node.outputs[0]), facts_of(node.outputs[0]).rank
        if operator_name(node) not in ELEMENTWISE or not isinstance(layout, Along) or rank is None:
            continue
        for x in (x for x in node.inputs if x is not None and layouts.get(x) is None and facts_of(x).is_float):
            axis = layout.axis - rank + len(shape := facts_of(x).shape or ())
            if axis >= 0 and shape[axis] != 1 and (x in numbered or _differs_along(behind(x, COPYING), axis)):
                yield Mixed(node, f"'{x.name}' has a row of its own for each place along that axis")


def _differs_along(value: ir.Value, axis: int) -> bool:
    if (tensor := stored_tensor(value)) is None:
        return value.is_graph_input()
    numbers = read(tensor)
    return bool((numbers != numbers.take([0], axis)).any())
