"""An output layer and its loss, with their gradients, a few labelled rows at a time.

The scores of a whole vocabulary at every position would be the largest tensor of a step by far.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, full, reshape, scalar, shape_of, times_transposed, vector, widened
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.control import if_else, loop
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.engine import cotangents
from onnx_autodiff.engine.differentiator import gradients_by
from onnx_autodiff.graph.attributes import permutation
from onnx_autodiff.graph.scopes import behind, input_of, made_by, operator_name, producer_of, reads
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.primitives.wait import wait_for
from onnx_autodiff.program import Program
from onnx_autodiff.rows.choice import Choice, on_fewer_rows
from onnx_autodiff.rows.grids import PRODUCTS, Grid, row_inputs
from onnx_autodiff.rows.masks import Mask, Masks
from onnx_autodiff.rules.registry import has_own_rule
from onnx_autodiff.shapes.dims import fresh
from onnx_autodiff.shapes.facts import facts_of

Seeds = list[tuple[ir.Value, Tensor]]

_MANY_CLASSES = 1024
_MOST_SCORES, _FEWEST_ROWS = 1 << 24, 256  # In a chunk


@dataclass(frozen=True)
class OutputLayer:
    """The `nodes` lead from the `inputs`, which have rows, to the losses of which `total` is the sum."""

    nodes: dict[ir.Node, Grid]
    inputs: dict[ir.Value, Grid]
    total: ir.Value
    labelled: Mask
    classes: int


def output_layers(program: Program, masks: Masks) -> Iterator[OutputLayer]:
    assert program.objective.loss is not None
    own = set(program.objective.loss.nodes)
    for term, losses in zip(program.objective.terms, program.objective.loss.unreduced):
        classes = (facts_of(term.output).shape or (0,))[-1]
        for choosing in losses.consumers() if isinstance(classes, int) and classes >= _MANY_CLASSES else ():
            sums = [node for node in choosing.outputs[0].consumers() if node.op_type == "ReduceSum" and node in own]
            for grid, labelled in masks.at(choosing).get(losses, {}).items() if len(sums) == 1 else ():
                assert isinstance(classes, int)
                if parts := _leading_to(choosing, grid, classes, masks, program):
                    yield OutputLayer(*parts, sums[0].outputs[0], labelled, classes)


def _leading_to(
    last: ir.Node, grid: Grid, classes: int, masks: Masks, program: Program
) -> tuple[dict[ir.Node, Grid], dict[ir.Value, Grid]] | None:
    """None unless all that has a score for each class is computed row by row, from something narrower."""

    def is_wide(value: ir.Value) -> bool:
        return (facts_of(value).shape or ())[-1:] == (classes,)

    nodes, inputs, has_scores = {}, {last.outputs[0]: grid}, False
    for node in reversed(program.model.graph):
        if (y := node.outputs[0]) in inputs and y in masks.late and (is_wide(y) or not has_scores):
            if (own := row_inputs(node, inputs[y], program.model)) is None:
                return None
            nodes[node] = inputs.pop(y)
            inputs |= own
            has_scores |= operator_name(node) in PRODUCTS
    return (dict(reversed(nodes.items())), inputs) if has_scores and not any(map(is_wide, inputs)) else None


def sum_in_chunks(layer: OutputLayer, masks: Masks, active: Container[ir.Value], seeds: Seeds) -> Seeds:
    """Make one Loop compute the layer's total, and the gradients of what it reads. Returns those, as further seeds.

    The loss is linear in the total, so the total's own gradient is known before the Loop starts.
    """
    model = current_builder().model
    start = [g for value, g in gradients_by([layer.total], seeds).items() if value is layer.total]
    current_builder().work_for("loss", "chunks")
    choice = Choice(next(iter(layer.nodes.values())).sizes, [layer.labelled], masks)
    count, made = dim(choice.chosen, 0), {y for node in layer.nodes for y in node.outputs}
    tied = {node: weight for node in layer.nodes if (weight := _tied_weight(node))}
    read = (x for node in layer.nodes for x in ([input_of(node), tied[node]] if node in tied else reads(node)))
    wanted = dict.fromkeys(x for x in read if x not in made and x in active)
    varied, weights = ([x for x in wanted if (x in layer.inputs) == has_rows] for has_rows in (True, False))
    # Each chunk reads all the layer's weights. If they train, it also adds to a gradient of their size.
    most = max(_MOST_SCORES // layer.classes, _FEWEST_ROWS * (1 + bool(weights)))
    chunks = op.Max(_rounded_up(count, vector(most)), 1)
    size = _rounded_up(count, chunks)

    def results_of(part: Tensor) -> list[Tensor]:
        """The total, the weights' gradients, and those of the part's rows."""
        # A reshape would look past another, and so past the value whose gradient is wanted.
        values = {x: op.Identity(choice.taken(x, grid, part)) for x, grid in layer.inputs.items()}
        for node, grid in layer.nodes.items():
            if node in tied:
                values[node.outputs[0]] = times_transposed(values[input_of(node)], Tensor(tied[node]))
            else:
                values |= zip(node.outputs, on_fewer_rows(node, grid, values, part))
        total = op.ReduceSum(values[node.outputs[0]], keepdims=0)
        wrt = [*(Tensor(x) for x in weights), *(values[x] for x in varied)]
        found = gradients_by([x.value for x in wrt], [(total.value, g) for g in start])
        gradients = [cotangents.or_zeros(found, x.value) for x in wrt]
        rows = (reshape(g, dim(part, 0), _row_sizes(layer, x)) for x, g in zip(varied, gradients[len(weights) :]))
        return [*map(widened, [total, *gradients[: len(weights)]]), *rows]

    def step(i: Tensor, carries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        pairs = list(zip(carries, results_of(choice.chosen[i * size : (i + 1) * size])))
        sums = [so_far + x for so_far, x in pairs[: 1 + len(weights)]]
        return [*sums, *(op.Concat(*pair, axis=0) for pair in pairs[len(sums) :])], []

    def in_turn() -> list[Tensor]:
        # Without the wait, onnxruntime would hold the zeros for good, as a constant.
        sums = [op.Expand(wait_for(constant(0, f.dtype), count), sizes) for f, sizes in zip(carried, totals)]
        no_rows = [full(vector(0, _row_sizes(layer, x)), 0, facts_of(x).dtype) for x in varied]
        return loop(scalar(chunks), [*sums, *no_rows], step, carried)[0]

    summed = [Tensor(x) for x in (layer.total, *weights)]
    totals, carried = list(map(shape_of, summed)), [x.facts.shaped(x.shape, _wide(x.dtype)) for x in summed]
    carried += [facts_of(x).shaped((fresh(), *(facts_of(x).shape or ())[_leading(layer, x) :])) for x in varied]
    total, *gradients = (
        if_else(scalar(chunks) > 1, in_turn, lambda: results_of(choice.chosen), carried) if weights else in_turn()
    )
    more = [(x, g.cast(Tensor(x).dtype)) for x, g in zip(weights, gradients)]
    more += [(x, choice.among_zeros(g, x, layer.inputs[x])) for x, g in zip(varied, gradients[len(weights) :])]

    rewrite(model, [producer_of(layer.total)], "chunks", lambda n: total)
    later = closure([producer_of(layer.total)], lambda node: node.successors())
    model.graph.extend([node for node in model.graph if node in later])
    return more


def _leading(layer: OutputLayer, x: ir.Value) -> int:
    return layer.inputs[x].leading_axes(x) or 0


def _row_sizes(layer: OutputLayer, x: ir.Value) -> Tensor:
    return shape_of(Tensor(x), _leading(layer, x))


def _wide(dtype: ir.DataType) -> ir.DataType:
    return dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT


def _tied_weight(node: ir.Node) -> ir.Value | None:
    """The matrix by whose transpose `node` multiplies. Neither it nor its gradient then needs a transposed copy."""
    flip = made_by(behind(input_of(node, 1)), "Transpose") if operator_name(node) == "MatMul" else None
    is_plain = flip and not has_own_rule(flip) and permutation(flip, 2) == [1, 0]
    return input_of(flip) if flip and is_plain and facts_of(input_of(flip)).rank == 2 else None


def _rounded_up(count: Tensor, divisor: Tensor) -> Tensor:
    return op.Div(count + divisor - 1, divisor)
