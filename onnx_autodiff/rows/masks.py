"""The nodes that ignore some rows of an input, each with a mask that a run can work out before the first layer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, dim, full, reshape, shape_of, vector
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.scopes import behind, input_of, made_by, operator_name, reads, required_inputs, run_by
from onnx_autodiff.graph.traits import COSTLY_WORDS, SHAPE_READERS
from onnx_autodiff.rows.grids import Grid
from onnx_autodiff.rules.registry import has_own_rule
from onnx_autodiff.shapes.dims import Dim
from onnx_autodiff.shapes.facts import Kind, facts_of

_SILENCING = (
    5000  # This far below its row's best, a score has a weight of exactly 0. The mildest mask in use is -10000.
)
_DEEPEST_BIAS = 8

Formula = Callable[[], Tensor]


@dataclass(frozen=True)
class Mask:
    """`build` takes the number of positions, and gives booleans that broadcast to `[examples, positions]`."""

    key: tuple[object, ...]
    build: Callable[[Tensor], Tensor] = field(compare=False)
    is_of_keys: bool = False


class Masks:
    """Values are `late` if they follow a layer or a weight that trains. The others are cheap, and may make a mask."""

    def __init__(self, model: ir.Model, trained: Collection[ir.Value]) -> None:
        data = [x for x in required_inputs(model.graph) if x not in trained and facts_of(x).kind is Kind.TENSOR]
        places = ((size, (x, axis)) for x in data if x.uses() for axis, size in enumerate(facts_of(x).shape or ()))
        self._places = dict(reversed(list(places)))
        self.late, self._fed = set(trained), set(data)
        for node in model.graph:
            if not self.reads_input_sizes(node):
                is_layer = any(word in inner.op_type for inner in run_by(node, model) for word in COSTLY_WORDS)
                self.late.update(node.outputs if is_layer or not self.late.isdisjoint(reads(node)) else ())
            if node.op_type not in SHAPE_READERS and not self._fed.isdisjoint(reads(node)):
                self._fed.update(node.outputs)

    def reads_input_sizes(self, node: ir.Node) -> bool:
        items = facts_of(node.outputs[0]).items if operator_name(node) == "Shape" else None
        return items is not None and all(map(self._is_known, items))

    def size(self, size: Dim) -> Tensor:
        return vector(size) if isinstance(size, int) else dim(Tensor(self._places[size][0]), self._places[size][1])

    def at(self, node: ir.Node) -> dict[ir.Value, dict[Grid, Mask]]:
        """For each input of which `node` ignores rows: which rows it does read."""
        found = () if has_own_rule(node) else (*self._selected(node), *self._attended(node))
        return {x: {grid: mask} for x, grid, mask in found if all(map(self._is_known, grid.sizes))}

    def _is_known(self, size: Dim | None) -> bool:
        return size in self._places or (isinstance(size, int) and size > 0)

    def _selected(self, node: ir.Node) -> Iterator[tuple[ir.Value, Grid, Mask]]:
        operator, result = operator_name(node), facts_of(node.outputs[0]).shape if node.outputs[0].name else None
        for index, x in enumerate(node.inputs if operator in ("Gather", "Mul", "Where") else ()):
            if x is None or x not in self.late or len(shape := facts_of(x).shape or ()) < 3 or node.inputs.count(x) > 1:
                continue
            if operator == "Gather":
                numbers = facts_of(input_of(node, 1)).numbers or ()
                if len(numbers) == 1 and node.attributes.get_int("axis", 0) % len(shape) == 1:
                    yield x, Grid.on(x), _position(numbers[0])
            elif shape == result and (index or operator == "Mul"):
                choice = behind(input_of(node, 1 - index if operator == "Mul" else 0), ("Identity", "Expand"))
                sizes = facts_of(choice).shape or ()
                is_by_row = len(sizes) == len(shape) and sizes[1] != 1 and set(sizes[2:]) == {1}
                if is_by_row and choice in self._fed and choice not in self.late:
                    yield x, Grid.on(x), _nonzero(choice, is_inverted=index == 2)

    def _attended(self, node: ir.Node) -> Iterator[tuple[ir.Value, Grid, Mask]]:
        """A key that no query sees changes nothing, and neither does its value."""
        if operator_name(node) == "Softmax" and (mask := self._visible(node.outputs[0])):
            yield input_of(node), Grid.on(input_of(node), 3), mask
        if node.op_type in ("MatMul", "Attend") and facts_of(values := input_of(node, 1)).rank == 4:
            weights = input_of(node, 2 * (node.op_type == "Attend"))
            if (mask := self._visible(weights)) and Grid.on(weights, 3).sizes == Grid.on(values, 2).sizes:
                yield values, Grid.on(values, 2), mask

    def _visible(self, weights: ir.Value) -> Mask | None:
        while (source := self._zeroed_like(weights)) is not None:
            weights = source
        softmax = made_by(weights, "Softmax")
        if softmax is None or facts_of(weights).rank != 4 or softmax.attributes.get_int("axis", -1) not in (-1, 3):
            return None
        parts: list[ir.Value] = []
        if (bias := self._bias(input_of(softmax), parts, _DEEPEST_BIAS)) is None or self._fed.isdisjoint(parts):
            return None

        def build(_: Tensor) -> Tensor:
            scores = bias() + full([1] * 4, 0, ir.DataType.FLOAT)
            is_silent = scores < op.ReduceMax(scores, [3]) - _SILENCING
            return op.ReduceMin(is_silent.cast(scores.dtype), [1, 2], keepdims=0) < 1

        return Mask((softmax,), build, is_of_keys=True)

    def _zeroed_like(self, weights: ir.Value) -> ir.Value | None:
        """The value that `weights` was made from, if they are zero wherever that is."""
        if (node := made_by(weights, "Identity", "Cast", "Mul", "Where")) is None:
            return None
        if node.op_type == "Where" and facts_of(input_of(node, 1)).numbers != [0]:
            return None
        source = input_of(node, 2 * (node.op_type == "Where"))
        return source if facts_of(source).shape == facts_of(weights).shape else None

    def _bias(self, scores: ir.Value, parts: list[ir.Value], depth: int) -> Formula | None:
        """What the `scores` would be if the layers gave zeros. It adds the values that it reads to `parts`."""
        if scores not in self.late:
            parts.append(scores)
            return lambda: Tensor(scores).cast(ir.DataType.FLOAT)
        node = made_by(scores, "Identity", "Cast", "Add", "Max", "Where")
        if node is None or not depth or facts_of(scores).rank != 4:
            return None
        condition = input_of(node) if node.op_type == "Where" else None
        if condition in self.late:
            return None
        parts += filter(None, [condition])
        terms = [self._bias(x, parts, depth - 1) for x in node.inputs[condition is not None :] if x is not None]

        def bias() -> Tensor:
            operands = [term() if term else constant(0.0) for term in terms]
            if condition is not None:
                return op.Where(Tensor(condition), *operands)
            return (op.Max if node.op_type == "Max" else op.Sum)(*operands)

        return bias if any(terms) else None


def _position(index: int) -> Mask:
    return Mask((index,), lambda positions: arange(positions) == (positions + index if index < 0 else index))


def _nonzero(choice: ir.Value, *, is_inverted: bool) -> Mask:
    def build(_: Tensor) -> Tensor:
        is_set = reshape(Tensor(choice), shape_of(Tensor(choice), 0, 2)).cast(ir.DataType.BOOL)
        return ~is_set if is_inverted else is_set

    return Mask((choice, is_inverted), build)
