"""Making the layers that treat each row alone compute only the rows that the loss needs."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.head import FEATURES
from onnx_autodiff.emit.arrays import vector
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import input_of, operator_name
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.program import Program
from onnx_autodiff.rows.choice import Choice, on_fewer_rows
from onnx_autodiff.rows.chunks import output_layers
from onnx_autodiff.rows.grids import PRODUCTS, Grid, row_inputs
from onnx_autodiff.rows.masks import Mask, Masks
from onnx_autodiff.rows.needs import Need, needs_of
from onnx_autodiff.shapes.dims import Dim
from onnx_autodiff.shapes.facts import facts_of

_SMALLEST_MATRIX = 1 << 14  # Below that, moving the rows costs more than skipping some saves.


@dataclass(frozen=True)
class _Plan:
    """A node computes the rows that one of the `masks` has."""

    grid: Grid
    inputs: Mapping[ir.Value, Grid]
    masks: Mapping[Mask, None]


def pack_rows(program: Program, masks: Masks) -> dict[ir.Value, ir.Value]:
    """Returns the packed twin of each value that now has one."""
    model, loss = program.model, program.objective.loss
    assert loss is not None
    results = [loss.total, *(statistic.value for statistic in program.mode.statistics.values())]
    needs = needs_of(results, masks, model)
    # The metrics and a new head's first fit read these nodes' inputs by name.
    spared = {*loss.nodes, *(node for node in model.graph if any(x and x.name == FEATURES for x in node.inputs))}
    spared |= {node for layer in output_layers(program, masks) for node in layer.nodes}
    if not (plans := _worthwhile(dict(_plans(needs, spared, model)))):
        return {}
    with_outputs = needs_of([*results, *model.graph.outputs, *program.objective.exposed], masks, model)
    is_enough = all(with_outputs.get(y) == needs.get(y) for node in plans for y in node.outputs)
    rest = [] if is_enough else [_unless_loss_only(program)]
    sizes = [node for node in model.graph if masks.reads_input_sizes(node) and input_of(node) in masks.late]
    rewrite(model, sizes, "rows", lambda n: vector(*map(masks.size, n.output.facts.items or ())))
    with Builder(model, model.graph).working_for("rows", "choice"):
        choices = _choices(plans, rest, masks)

    twins: dict[tuple[ir.Value, Choice], Tensor] = {}

    def on_chosen_rows(n: Call) -> list[Tensor]:
        plan, choice = plans[n.node], choices[n.node]
        inputs = {x: twins[x, choice] if (x, choice) in twins else choice.taken(x, at) for x, at in plan.inputs.items()}
        outputs = on_fewer_rows(n.node, plan.grid, inputs, choice.chosen)
        twins.update({(y, choice): packed for y, packed in zip(n.node.outputs, outputs)})
        return [choice.put_back(packed, y, plan.grid) for y, packed in zip(n.node.outputs, outputs)]

    rewrite(model, plans, "rows", on_chosen_rows)
    model.graph.sort()
    return {value: packed.value for (value, _), packed in twins.items()}


def _plans(
    needs: Mapping[ir.Value, Need], spared: Container[ir.Node], model: ir.Model
) -> Iterator[tuple[ir.Node, _Plan]]:
    for node in model.graph:
        first, *others = [needs[y] for y in node.outputs if y in needs and node not in spared] or [{}]
        for grid, rows in first.items():
            if all(other == first for other in others) and (inputs := row_inputs(node, grid, model)):
                yield node, _Plan(grid, inputs, rows)


def _worthwhile(plans: Mapping[ir.Node, _Plan]) -> dict[ir.Node, _Plan]:
    """Those that are joined to a large product."""

    def is_large(node: ir.Node) -> bool:
        widths = [(facts_of(value).shape or (0,))[-1] for value in (input_of(node), node.outputs[0])]
        return math.prod(width if isinstance(width, int) else 0 for width in widths) >= _SMALLEST_MATRIX

    products = [node for node in plans if operator_name(node) in PRODUCTS and is_large(node)]
    kept = closure(products, lambda node: filter(plans.__contains__, (*node.predecessors(), *node.successors())))
    return {node: plan for node, plan in plans.items() if node in kept}


def _choices(plans: Mapping[ir.Node, _Plan], rest: list[Mask], masks: Masks) -> dict[ir.Node, Choice]:
    """All that comes before a layer of attention shares one, since a change of rows costs a copy."""
    shared: dict[object, dict[Mask, None]] = defaultdict(dict)
    for plan in plans.values():
        shared[plan.grid.sizes] |= plan.masks if any(mask.is_of_keys for mask in plan.masks) else {}

    @functools.cache
    def choice(sizes: tuple[Dim, Dim], own: tuple[Mask, ...]) -> Choice:
        return Choice(sizes, [*own, *rest], masks)

    def masks_of(plan: _Plan) -> Mapping[Mask, None]:
        return shared[plan.grid.sizes] if any(mask.is_of_keys for mask in plan.masks) else plan.masks

    return {node: choice(plan.grid.sizes, tuple(masks_of(plan))) for node, plan in plans.items()}


def _unless_loss_only(program: Program) -> Mask:
    """An output needs rows that the loss does not, so the caller says whether that output will be read."""
    switch = program.interface.add_optional_input("loss_only", np.array(False), Role.LOSS_ONLY)
    return Mask((switch.value,), lambda _: ~switch)
