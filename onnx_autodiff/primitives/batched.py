"""The primitives whose sum over many trips of a Loop is one primitive over their stacked operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_autodiff.emit.arrays import as_matrix, dim, move_axis, vector
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.primitives.contract import contract
from onnx_autodiff.primitives.scatter import scatter_add, unslice


@dataclass(frozen=True)
class Batch:
    """`total(stacks, like)` is the sum of the term over all trips, given `rows` stacked in the trips' order."""

    rows: Sequence[Tensor]
    total: Callable[[Sequence[Tensor], Tensor], Tensor]
    is_sparse: bool
    minds_order: bool = False  # If not, any order will do that is the same for all the rows.


def batch_of(term: Tensor, trip: Tensor) -> Batch | None:
    node = term.value.producer()
    if node is None or node.domain != PRIVATE_DOMAIN or node.op_type not in ("Contract", "ScatterAdd"):
        return None
    first, second, _ = (Tensor(value) for value in node.inputs if value is not None)
    if node.op_type == "Contract":
        columns = bool(node.attributes.get_int("columns"))

        def one_product(stacks: Sequence[Tensor], like: Tensor) -> Tensor:
            a, b = (as_matrix(move_axis(stack, 0, 1), 1) if columns else stack for stack in stacks)
            return contract(a, b, like, columns=columns)

        return Batch([first, second], one_product, is_sparse=False)
    if term.rank is None:
        return None
    axis = node.attributes["axis"].as_int() % term.rank

    def rows_in_order(stacks: Sequence[Tensor], like: Tensor) -> Tensor:
        rows = move_axis(stacks[0], 0, axis)
        return unslice(rows, vector(0), dim(rows, axis), vector(axis), vector(1), like=like)

    def rows_by_index(stacks: Sequence[Tensor], like: Tensor) -> Tensor:
        return scatter_add(move_axis(stacks[0], 0, axis), stacks[1], like=like, axis=axis)

    if second.value is trip.value:
        return Batch([first], rows_in_order, is_sparse=True, minds_order=True)
    return Batch([first, second], rows_by_index, is_sparse=True)
