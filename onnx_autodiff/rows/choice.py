"""Some of the rows, as a run chooses them, and copies of nodes that compute only those."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, dim, flat, reshape, shape_of, vector
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.edit import copy_nodes
from onnx_autodiff.graph.scopes import input_of
from onnx_autodiff.graph.traits import RESHAPES
from onnx_autodiff.primitives.rows import among_zeros, pack, unpack
from onnx_autodiff.rows.grids import Grid
from onnx_autodiff.rows.masks import Mask, Masks
from onnx_autodiff.shapes.dims import Dim, fresh
from onnx_autodiff.shapes.facts import Facts, facts_of, set_facts

_INT64 = ir.DataType.INT64


class Choice:
    """The rows that any of the masks has. A value that holds only those has a single example, so it keeps its rank."""

    def __init__(self, sizes: tuple[Dim, Dim], of: Iterable[Mask], masks: Masks) -> None:
        self._sizes = examples, positions = [masks.size(size) for size in sizes]
        self._total, distinct = examples * positions, dict.fromkeys(mask.build(positions).value for mask in of)
        is_chosen = functools.reduce(op.Or, map(Tensor, distinct))
        found = flat(op.NonZero(flat(op.Expand(is_chosen, vector(examples, positions)))))
        # With no row at all, there would be none to repeat.
        self.chosen = op.Slice.outputs(
            [Facts(_INT64, (fresh("rows"),))], vector(found, 0), [0], op.Max(dim(found, 0), op.Min(self._total, 1))
        )[0]
        count, nowhere = dim(self.chosen, 0), Facts(_INT64, (sizes[0] * sizes[1],))
        others = op.Expand.outputs([nowhere], count, self._total)[0]
        self._slots = op.ScatterElements(others, self.chosen, arange(count))

    def taken(self, x: ir.Value, grid: Grid, part: Tensor | None = None) -> Tensor:
        """`part` may name some of the chosen rows. No gradient can then pass."""
        leading = grid.leading_axes(x) or 0
        rows = reshape(Tensor(x), self._total, shape_of(Tensor(x), leading))
        rows = pack(rows, self.chosen, self._slots) if part is None else op.Gather(rows, part)
        return reshape(rows, [1] * (leading - 1), shape_of(rows))

    def put_back(self, packed: Tensor, like: ir.Value, grid: Grid) -> Tensor:
        leading = grid.leading_axes(like) or 0
        rows = unpack(reshape(packed, shape_of(packed, leading - 1)), self.chosen, self._slots)
        return self._laid_out(rows, leading)

    def among_zeros(self, rows: Tensor, like: ir.Value, grid: Grid) -> Tensor:
        return self._laid_out(among_zeros(rows, self._slots), grid.leading_axes(like) or 0)

    def _laid_out(self, rows: Tensor, leading: int) -> Tensor:
        return rows if leading == 1 else reshape(rows, *self._sizes, shape_of(rows, 1))


def on_fewer_rows(node: ir.Node, grid: Grid, inputs: Mapping[ir.Value, Tensor], rows: Tensor) -> list[Tensor]:
    """The outputs of a copy of `node` that reads these `inputs`, which have as many rows as the vector `rows`."""

    def facts(y: ir.Value) -> Facts:
        leading = grid.leading_axes(y) or 0
        return facts_of(y).shaped((*[1] * (leading - 1), *(rows.shape or ()), *(facts_of(y).shape or ())[leading:]))

    if node.op_type in RESHAPES:
        sizes = facts(node.outputs[0]).shape or ()
        return [reshape(inputs[input_of(node)], *(size if isinstance(size, int) else dim(rows, 0) for size in sizes))]
    (copy,) = copy_nodes([node], {x: packed.value for x, packed in inputs.items()})
    for y, own in zip(node.outputs, copy.outputs):
        own.name, own.shape = y.name and f"{y.name}/rows", None
        set_facts(own, facts(y))
    current_builder().place([copy])
    return list(map(Tensor, copy.outputs))
