"""Where a value has its rows, and which nodes treat each row alone."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.graph.scopes import operator_name, subgraphs
from onnx_autodiff.graph.traits import COMPARISONS, ELEMENTWISE, REDUCTIONS, RESHAPES
from onnx_autodiff.independence.layout import RULES, Along, Mixes, Site
from onnx_autodiff.rules.registry import has_own_rule
from onnx_autodiff.shapes.dims import Dim, exact_quotient
from onnx_autodiff.shapes.facts import facts_of

PRODUCTS = frozenset(["MatMul", "Gemm", "com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4"])
# Their settings do not depend on the number of rows, so a copy can take fewer.
_TAKING_ANY_ROWS = {
    *(*ELEMENTWISE, *COMPARISONS, *REDUCTIONS, *RESHAPES, *PRODUCTS),
    *("Cast", "IsNaN", "Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization", "Split", "GatherElements"),
    *(f"{PRIVATE_DOMAIN}.{name}" for name in ("OverRootMeanSquare", "SelfGated", "Pick")),
}


@dataclass(frozen=True)
class Grid:
    """The numbers of examples and of positions, and where each lies."""

    sizes: tuple[Dim, Dim]
    axes: tuple[Along, Along]

    @classmethod
    def on(cls, value: ir.Value, positions: int = 1) -> Grid:
        shape = facts_of(value).shape or ()
        return cls((shape[0], shape[positions]), (Along(0), Along(positions)))

    def leading_axes(self, value: ir.Value) -> int | None:
        """How many axes number the rows of `value`. None unless those come first, and hold nothing else."""
        (examples, positions), shape = self.sizes, facts_of(value).shape or ()
        if self.axes == (Along(0), Along(1)) and shape[:2] == self.sizes:
            return 2
        return 1 if self.axes == (Along(0), Along(0, examples)) and shape[:1] == (examples * positions,) else None


def grid_before(node: ir.Node, x: ir.Value, grid: Grid, model: ir.Model) -> Grid | None:
    """Where the input `x` has the rows, if each row of the outputs, which lie in `grid`, reads only its own of `x`."""
    if operator_name(node) not in RULES or subgraphs(node) or has_own_rule(node):
        return None
    rule, data = RULES[operator_name(node)]
    if any(value is x and index not in data for index, value in enumerate(node.inputs)):
        return None

    def leading_to(after: Along, count: Dim, outers: list[Dim]) -> Along | None:
        for axis, size in enumerate(facts_of(x).shape or ()):
            for layout in (Along(axis, outer) for outer in outers if exact_quotient(size, outer * count) is not None):
                with contextlib.suppress(Mixes):
                    if rule(Site(node, model, count, {x: layout})) == after:
                        return layout
        return None

    examples = leading_to(grid.axes[0], grid.sizes[0], [1])
    positions = examples and leading_to(grid.axes[1], grid.sizes[1], [1, grid.sizes[0]])
    return Grid(grid.sizes, (examples, positions)) if examples and positions else None


def row_inputs(node: ir.Node, grid: Grid, model: ir.Model) -> dict[ir.Value, Grid] | None:
    """The inputs that have the rows. None unless the node can compute any choice of its rows from those of them."""
    operator, (result, *_) = operator_name(node), node.outputs
    if operator not in _TAKING_ANY_ROWS or not all(grid.leading_axes(y) for y in node.outputs):
        return None
    row = (facts_of(result).shape or ())[grid.leading_axes(result) :]
    if operator in RESHAPES and not all(isinstance(size, int) for size in row):
        return None
    found = {}
    for index, x in enumerate(node.inputs[:1] if operator in RESHAPES else node.inputs):
        if x is None:
            continue
        if (own := grid_before(node, x, grid, model)) and own.leading_axes(x):
            found[x] = own
        elif (shape := facts_of(x).shape) is None:
            return None
        elif not (operator in PRODUCTS and index and (len(shape) == 2 or node.domain) and (index < 2 or node.domain)):
            is_setting = index and operator in (*REDUCTIONS, "Split")
            if not is_setting and any(size != 1 for size in shape[: max(len(shape) - len(row), 0)]):
                return None
    return found or None
