"""The walk that gives every value its layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.graph.scopes import operator_name, reads, subgraphs
from onnx_autodiff.graph.traits import SHAPE_READERS, SHAPED_ALIKE
from onnx_autodiff.independence.layout import RULES, Along, Layout, Mixed, Mixes, Mixing, Site, check_stand_in
from onnx_autodiff.shapes.dims import Dim
from onnx_autodiff.shapes.facts import facts_of, is_fixed, unknowns_of

_READING_SHAPES = SHAPE_READERS | SHAPED_ALIKE
ADAPTING = ("BatchNormalization", "DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")


def layouts_in(
    model: ir.Model, batch: Dim, given: Mapping[ir.Value, Along], *, for_training: bool = False
) -> dict[ir.Value, Layout]:
    """`given` holds the values that the examples come in by. Calls must have been inlined.

    `for_training` overlooks the layers that are made to adapt to each batch.
    """
    analysis = LayoutWalk(model, batch, given, for_training)
    analysis.run(model.graph)
    return analysis.layouts


class LayoutWalk:
    def __init__(self, model: ir.Model, batch: Dim, given: Mapping[ir.Value, Along], for_training: bool) -> None:
        self._model, self._batch, self._given, self._for_training = model, batch, given, for_training
        self._input_sizes = unknowns_of(map(facts_of, model.graph.inputs))
        self.layouts: dict[ir.Value, Layout] = dict(given)

    def run(self, graph: ir.Graph) -> list[Layout]:
        for node in graph:
            try:
                results = self.of_node(node)
            except Mixes as error:
                results = [Mixed(node, str(error), error.mixing)] * len(node.outputs)
            self.layouts |= {y: self._given.get(y, layout) for y, layout in zip(node.outputs, results)}
        return self._of(graph.outputs)

    def _of(self, values: Iterable[ir.Value | None]) -> list[Layout]:
        return [None if value is None else self.layouts.get(value) for value in values]

    def of_node(self, node: ir.Node) -> Sequence[Layout]:
        name = operator_name(node)
        if name in ("If", "Loop"):
            return self._of_if(node) if name == "If" else self._of_loop(node)
        read = [value for value in reads(node) if not self._only_shapes(node, value)]
        layouts = [layout for layout in self._of(read) if layout is not None]
        mixed = next((layout for layout in layouts if isinstance(layout, Mixed)), None)
        if mixed or not layouts:
            return [mixed] * len(node.outputs)
        if (
            self._for_training
            and name in ADAPTING
            and isinstance(first := self.layouts.get(read[0]), Along)
            and len(layouts) == 1
            and first.axis == 0
        ):
            return [first, *[None] * (len(node.outputs) - 1)]
        if name not in RULES or subgraphs(node):
            raise Mixes("its operator is not known to keep examples apart", Mixing.UNKNOWN)
        (rule, data), site = RULES[name], Site(node, self._model, self._batch, {x: self.layouts.get(x) for x in read})
        if settings := [site.value(index) for index in site.held if index not in data]:
            raise Mixes(
                f"its input '{settings[0].name}' depends on the examples, and applies to them all", Mixing.POOLED
            )
        return [rule(site)] * len(node.outputs)

    def _only_shapes(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether `node` takes nothing from `value` but its type, or sizes that no example has a say in."""
        if operator_name(node) == "CastLike":
            return value is not node.inputs[0]
        if operator_name(node) == "Slice" and facts_of(value).rank == 1:  # A barrier takes nothing.
            return all(bound and facts_of(bound).numbers == [0] for bound in node.inputs[1:3])
        if operator_name(node) not in _READING_SHAPES:
            return False
        return not isinstance(self.layouts.get(value), Mixed) or is_fixed(facts_of(value).shape, self._input_sizes)

    def _of_if(self, node: ir.Node) -> Sequence[Layout]:
        then, otherwise = map(self.run, subgraphs(node))
        results = [_either(node, a, b) for a, b in zip(then, otherwise)]
        for branch in subgraphs(node):
            self._check_stand_ins(branch.outputs, results)
        return self._steered(node, node.inputs, results)

    def _of_loop(self, node: ir.Node) -> Sequence[Layout]:
        (body,), carries = subgraphs(node), self._of(node.inputs[2:])
        while True:
            self.layouts |= zip(body.inputs[2:], carries)
            results = self.run(body)[1:]
            joined = [_either(node, before, after) for before, after in zip(carries, results)]
            if joined == carries:
                break
            carries = joined
        self._check_stand_ins(node.inputs[2:], carries)
        self._check_stand_ins(body.outputs[1:], carries)
        rows = [row.at(row.axis + 1) if isinstance(row, Along) else row for row in results[len(carries) :]]
        return self._steered(node, [*node.inputs[:2], body.outputs[0]], [*carries, *rows])

    def _check_stand_ins(self, values: Iterable[ir.Value | None], joined: Iterable[Layout]) -> None:
        for value, layout in zip(values, joined):
            if value is not None and self.layouts.get(value) is None and isinstance(layout, Along):
                check_stand_in(value, layout, self._batch)

    def _steered(self, node: ir.Node, controls: Sequence[ir.Value | None], results: list[Layout]) -> Sequence[Layout]:
        for layout in self._of(controls):
            if isinstance(layout, Mixed):
                return [layout] * len(results)
            if layout is not None:
                raise Mixes("its path depends on the examples, and is the same for them all", Mixing.POOLED)
        return results


def _either(node: ir.Node, a: Layout, b: Layout) -> Layout:
    if a is None or b is None or a == b:
        return a or b
    mixed = next((layout for layout in (a, b) if isinstance(layout, Mixed)), None)
    return mixed or Mixed(node, "it has the examples along one axis or another, depending on its path")
