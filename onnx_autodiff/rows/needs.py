"""Which rows of each value some results depend on."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnx_autodiff.graph.scopes import reads
from onnx_autodiff.rows.grids import Grid, grid_before
from onnx_autodiff.rows.masks import Mask, Masks

# Each entry alone bounds the rows, to those that one of its masks has. Without an entry, all may matter.
Need = Mapping[Grid, Mapping[Mask, None]]


def needs_of(results: Iterable[ir.Value], masks: Masks, model: ir.Model) -> dict[ir.Value, Need]:
    """For the late values that the `results` depend on."""
    needs: dict[ir.Value, Need] = {value: {} for value in results}
    for node in reversed(model.graph):
        if masks.reads_input_sizes(node) or not (asked := [needs[y] for y in node.outputs if y in needs]):
            continue
        need, own = functools.reduce(_either, asked), masks.at(node)
        for x in filter(masks.late.__contains__, _operands(node)):
            found = {grid: {mask: None} for grid, mask in own.get(x, {}).items()} | {
                before: rows for grid, rows in need.items() if (before := grid_before(node, x, grid, model))
            }
            needs[x] = _either(needs[x], found) if x in needs else found
    return needs


def _operands(node: ir.Node) -> list[ir.Value]:
    """Attend names its scores only for its gradient's sake."""
    return reads(node)[node.op_type == "Attend" :]


def _either(a: Need, b: Need) -> Need:
    return {grid: {**a[grid], **b[grid]} for grid in a if grid in b}
