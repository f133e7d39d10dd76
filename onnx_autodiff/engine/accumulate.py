"""Summing, over the trips of a Loop, the gradient of a value that its body captures."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_autodiff.emit.arrays import flip, same_shape
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.control import if_else
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine import cotangents
from onnx_autodiff.engine.tape import LoopHost
from onnx_autodiff.graph.scopes import behind, input_of, made_by, operator_name
from onnx_autodiff.primitives.batched import Batch, batch_of
from onnx_autodiff.shapes.facts import Kind


class Accumulator:
    """Most terms are added to a carry. Those that can be summed for all trips at once are put off until the end.

    So reading one row of a tensor does not cost a whole tensor on each trip, and a weight's gradient is one large
    matrix product instead of many small ones.
    """

    def __init__(self, primal: Tensor, host: LoopHost, *, defers_products: bool) -> None:
        self.primal = primal
        self._host, self._defers_products = host, defers_products
        self._batches: list[Batch] = []
        self._tapes: dict[ir.Value, Tensor] = {}  # For the rows that the forward Loop has stacked already
        self._has_dense_terms = False

    @property
    def rows(self) -> list[Tensor]:
        """What each trip must emit for the terms that were put off."""
        return [row for batch in self._batches for row in batch.rows if row.value not in self._tapes]

    def add(self, total: Tensor, g: Tensor, trip: Tensor) -> Tensor:
        for term in _terms(g):
            batch = batch_of(term, trip)
            if batch is not None and self._is_worthwhile(batch):
                self._batches.append(batch)
                self._tapes |= {row.value: tape for row in batch.rows if (tape := self._tape_of(row, trip)) is not None}
            else:
                total, self._has_dense_terms = cotangents.add(total, term), True
        return total

    def finish(self, dense: Tensor, stacks: Iterator[Tensor], trips: Tensor) -> Tensor:
        """`stacks` yields the stacked `rows`, last trip first."""
        if not self._batches:
            return dense
        operands = [self._stacked(batch, stacks) for batch in self._batches]

        def with_deferred_terms() -> list[Tensor]:
            total, *others = (batch.total(stacked, self.primal) for batch, stacked in zip(self._batches, operands))
            for term in [*others, dense] if self._has_dense_terms else others:
                total = total + term
            return [total]

        # After no trips at all, the stacks do not even have the right rank.
        zeros = cotangents.zeros
        return if_else(trips > 0, with_deferred_terms, lambda: [zeros(self.primal)], [dense.facts])[0]

    def _stacked(self, batch: Batch, stacks: Iterator[Tensor]) -> list[Tensor]:
        if not batch.minds_order and self._tapes.keys().isdisjoint(row.value for row in batch.rows):
            return [next(stacks) for _ in batch.rows]
        return [self._tapes[row.value] if row.value in self._tapes else flip(next(stacks), 0) for row in batch.rows]

    def _tape_of(self, row: Tensor, trip: Tensor) -> Tensor | None:
        read = made_by(_source(row).value, "Gather")
        if read is None or read.inputs[1] is not trip.value or read.attributes.get_int("axis", 0) != 0:
            return None
        return Tensor(input_of(read)) if self._host.is_stack(input_of(read)) else None

    def _is_worthwhile(self, batch: Batch) -> bool:
        if not all(self._host.is_stackable(row.facts) for row in batch.rows):
            return False
        if batch.is_sparse:
            return True
        # Stacking a product's factors costs memory, and one that is captured would be stacked again and again.
        return self._defers_products and all(_source(row).value.graph is current_builder().graph for row in batch.rows)


def _terms(total: Tensor) -> Iterator[Tensor]:
    """A partial sum that is added twice stays whole the second time, or each such sum would double the terms."""
    pending, opened = [total], set()
    while pending:
        term = _source(pending.pop())
        addends = [] if term.value in opened else _inputs(term.value.producer(), "Add")
        if term.facts.kind is Kind.TENSOR and addends and all(same_shape(addend, total) for addend in addends):
            opened.add(term.value)
            pending += addends
        else:
            yield term


def _source(x: Tensor) -> Tensor:
    return Tensor(behind(x.value, only=lambda copy: copy.graph is current_builder().graph))


def _inputs(node: ir.Node | None, operator: str) -> list[Tensor]:
    if node is None or operator_name(node) != operator or node.graph is not current_builder().graph:
        return []
    return [Tensor(value) for value in node.inputs if value is not None]
