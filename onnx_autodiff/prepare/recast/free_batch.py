"""`--free-batch`: making a fixed batch symbolic, and mending the nodes in which an exporter wrote its size.

These are guesses, since a size of 1 does not show what it counts. So the result must be checked by running it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import cast

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, shape_of, vector
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.edit import set_inputs
from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.scopes import defined_in, input_of, operator_name, required_inputs
from onnx_autodiff.graph.traits import ELEMENTWISE, FIRST_STATES
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.prepare.calls import inline_calls
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.shapes.dims import Dim, exact_quotient, unknowns_in
from onnx_autodiff.shapes.facts import Shape, facts_of
from onnx_autodiff.shapes.infer import infer_node


def batched_inputs(model: ir.Model) -> list[ir.Value]:
    """Those whose first size is that of the first input. There are none if that is symbolic."""
    firsts = {value: shape[0] for value in required_inputs(model.graph) if (shape := facts_of(value).shape)}
    size = next(iter(firsts.values()), None)
    return [value for value, first in firsts.items() if first == size and isinstance(size, int)]


def free_batch(model: ir.Model) -> None:
    inline_calls(model, keeps=lambda node: False)
    inputs, fixed = batched_inputs(model), {value: facts_of(value).shape or () for value in defined_in(model.graph)}
    name = Namespace(str(size) for value in model.graph.inputs for size in value.shape or ()).claim("batch")
    for value in inputs:
        value.shape = ir.Shape([name, *list(value.shape or ())[1:]])
    refresh_facts(model)
    mender, builder = _Mender(inputs[0], fixed), Builder(model, model.graph)
    for node in list(model.graph):
        with builder.working_for(node, "batch", before=node):
            mender.mend(node)
        infer_node(node, model)
    for value in model.graph.outputs:
        declare(value, with_names=True, rank_hint=value.shape)


class _Mender:
    """`fixed` has the shapes from before the batch was freed."""

    def __init__(self, lead: ir.Value, fixed: Mapping[ir.Value, Shape]) -> None:
        self._lead, self._fixed, self._batch = Tensor(lead), fixed, (facts_of(lead).shape or ())[0]
        self._size = cast(int, fixed[lead][0])
        self._outers: dict[Dim, Dim] = {}  # By a size that the batch was merged into: what lies before it in that

    def mend(self, node: ir.Node) -> None:
        operator, held = operator_name(node), [x for x in node.inputs if x and self._axis(x) is not None]
        if not held or (axis := self._axis(held[0])) is None:
            return
        is_first = held[0] is node.inputs[0]
        if operator == "Reshape" and is_first and (place := self._place_after(node, axis)) is not None:
            self._scale(node, 1, place)
        elif operator == "Resize" and len(node.inputs) > 3 and node.inputs[3] and "axes" not in node.attributes:
            self._scale(node, 3, axis)
        elif operator == "Expand" and is_first and self._size != 1:
            self._scale(node, 1, axis + len(self._fixed[node.outputs[0]]) - len(self._fixed[held[0]]))
        elif operator == "Squeeze" and len(node.inputs) == 1:
            ones = [index for index, size in enumerate(facts_of(held[0]).shape or ()) if size == 1]
            node.op_type = "Squeeze" if ones else "Identity"
            set_inputs(node, [held[0], *[vector(ones).value] * bool(ones)])
        for index, x in enumerate(node.inputs):
            if x is not None and x not in held and (rank := facts_of(x).rank):
                if (node.op_type, index) in FIRST_STATES:
                    self._repeat(node, index, 1)
                elif operator == "Concat" and node.attributes.get_int("axis", 0) % rank != axis:
                    self._repeat(node, index, axis)
                elif operator in ELEMENTWISE and self._size != 1:
                    self._repeat(node, index, axis + rank - len(self._fixed[held[0]]))

    def _has_batch(self, size: object) -> bool:
        return not unknowns_in([self._batch]).isdisjoint(unknowns_in([size]))

    def _axis(self, x: ir.Value) -> int | None:
        return next((axis for axis, size in enumerate(facts_of(x).shape or ()) if self._has_batch(size)), None)

    def _place_after(self, reshape: ir.Node, axis: int) -> int | None:
        """The axis of the result before which as many elements come as before the batch now."""
        size, wanted = (facts_of(input_of(reshape)).shape or ())[axis], self._fixed[reshape.outputs[0]]
        before = math.prod(self._fixed[input_of(reshape)][:axis]) * self._outers.get(size, 1)
        outers = {place: exact_quotient(before, math.prod(wanted[:place])) for place in range(len(wanted))}
        within = [(place, outer) for place, outer in outers.items() if outer is not None]
        if len(within) > 1 and within[-1][0] == len(wanted) - 1 and wanted[-1] != self._size and before != 1:
            within.pop()  # The last axis holds features, so a batch of one has joined the axis before it.
        place, outer = next(
            ((place, outer) for place, outer in within if outer == 1), within[-1] if within else (None, 1)
        )
        if place is not None and outer != 1 and (share := exact_quotient(wanted[place], self._size)) is not None:
            self._outers[share * self._batch] = outer
        return place

    def _scale(self, node: ir.Node, index: int, place: int) -> None:
        """Make one entry of a list of sizes grow with the batch, unless the list follows it already."""
        sizes = Tensor(input_of(node, index))
        if (items := sizes.facts.items) and not any(map(self._has_batch, items)) and items[place] not in (0, -1, None):
            own = sizes[place : place + 1] // self._size * dim(self._lead, 0)
            node.replace_input_with(index, vector(sizes[:place], own, sizes[place + 1 :]).value)

    def _repeat(self, node: ir.Node, index: int, axis: int) -> None:
        """An exporter has folded an Expand along the batch into a constant."""
        x = Tensor(input_of(node, index))
        if axis >= 0 and (x.shape or ())[axis] == self._size:
            sizes = vector(shape_of(x, 0, axis), dim(self._lead, 0), shape_of(x, axis + 1))
            node.replace_input_with(index, op.Expand(op.Slice(x, [0], [1], [axis]), sizes).value)
