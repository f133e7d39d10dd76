"""Turning a loss that ends in a sum or a mean over the batch into the loss that each example has alone."""

from __future__ import annotations

from collections.abc import Container, Mapping

import onnx_ir as ir

from onnx_autodiff.emit.arrays import count, dim, move_axis, reshape, scalar, vector
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.tensor import Operator, Tensor, op
from onnx_autodiff.graph.scopes import operator_name, reads
from onnx_autodiff.independence.batch import Entry
from onnx_autodiff.independence.layout import Along, Layout, Mixed
from onnx_autodiff.rules.linear import ELEMENTWISE
from onnx_autodiff.shapes.dims import exact_quotient, unknowns_in
from onnx_autodiff.shapes.facts import facts_of, unknowns_of

_REDUCING = ("ReduceSum", "ReduceMean")
_COPYING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", *_REDUCING)  # Of one number, that is.
_ADDITIVE = ("Add", "Sub", "Sum", "Mean", "Neg", "Cast")


class NotASum(Exception):
    def __init__(self, cause: Mixed) -> None:
        self.cause = cause


class OwnLosses:
    """Each reduction over the batch becomes one within each example, and the arithmetic after it is done for each.

    That arithmetic must be linear in the `active` totals. It may divide by others, such as the number of labels.
    """

    def __init__(self, entry: Entry, layouts: Mapping[ir.Value, Layout], active: Container[ir.Value]) -> None:
        self._entry, self._layouts, self._active = entry, layouts, active

    def __call__(self, loss: ir.Value) -> Tensor:
        """A vector, with an element for each example."""
        return op.Expand(self._own(loss), self._entry.count())

    def _own(self, value: ir.Value) -> Tensor:
        node, layout, x = value.producer(), self._layouts.get(value), Tensor(value)
        if node is None or (layout is None and not self._reads_batch_size(value)):
            return scalar(x)
        name, operands = operator_name(node), [operand for operand in node.inputs if operand is not None]
        if layout is None and self._is_multiple_of_batch(value):
            return scalar(x) // scalar(op.Max(self._entry.count(), 1)).cast(x.dtype)
        if name in _REDUCING and isinstance(held := self._layouts.get(operands[0]), Along):
            return Operator(name)(by_example(Tensor(operands[0]), held, self._entry), [1], keepdims=0)
        if name in _COPYING and is_one_number(operands[0]):
            return self._own(operands[0])
        if (name in ELEMENTWISE or name == "Cast") and all(map(is_one_number, operands)) and self._is_linear(node):
            inputs = [operand and self._own(operand).value for operand in node.inputs]
            return Tensor(current_builder().emit(name, inputs, node.attributes)[0])
        causes = (self._layouts.get(operand) for operand in operands if not is_one_number(operand))
        reason = "its result is no sum or mean of the examples' own losses"
        raise NotASum(next((cause for cause in causes if isinstance(cause, Mixed)), Mixed(node, reason)))

    def _is_linear(self, node: ir.Node) -> bool:
        is_total = [x is not None and x in self._active and self._layouts.get(x) is not None for x in node.inputs]
        if not any(is_total) or node.op_type in _ADDITIVE:
            return True
        if node.op_type == "Mul":
            return sum(x is not None and self._layouts.get(x) is not None for x in node.inputs) == 1
        return node.op_type == "Div" and not is_total[1]

    def _is_multiple_of_batch(self, value: ir.Value) -> bool:
        """A static size tells nothing, unless it is that of a whole tensor of examples."""
        (size,), node = facts_of(value).items or [None], value.producer()
        if isinstance(self._entry.size, int):
            return node is not None and operator_name(node) == "Size"
        return size is not None and exact_quotient(size, self._entry.size) is not None

    def _reads_batch_size(self, value: ir.Value) -> bool:
        pending, seen, batch = [value], {value}, unknowns_in([self._entry.size])
        while pending:
            facts = facts_of(current := pending.pop())
            if batch and facts.content is not None and None not in (facts.items or ()):
                if batch & unknowns_of([facts]):
                    return True
            elif self._layouts.get(current) is not None:
                return True
            elif (node := current.producer()) is not None:
                pending += [operand for operand in reads(node) if operand not in seen]
                seen.update(reads(node))
        return False


def is_one_number(value: ir.Value) -> bool:
    shape = facts_of(value).shape
    return shape is not None and all(size == 1 for size in shape)


def by_example(x: Tensor, layout: Along, entry: Entry) -> Tensor:
    """A matrix with a row for each example."""
    batch = entry.count()
    each = count(x) // op.Max(batch, 1)
    if layout.axis == 0 and layout.outer == 1:
        return reshape(x, batch, each)
    before = count(x, 0, layout.axis) * outer_size(x, layout, entry)
    return reshape(move_axis(reshape(x, before, batch, each // op.Max(before, 1)), 1, 0), batch, each)


def outer_size(x: Tensor, layout: Along, entry: Entry) -> Tensor:
    """`layout.outer` at run time."""
    if isinstance(layout.outer, int):
        return vector(layout.outer)
    inner = exact_quotient((x.shape or ())[layout.axis], layout.outer * entry.size)
    assert isinstance(inner, int), "the rule for Reshape lets no other layout through"
    return dim(x, layout.axis) // op.Max(entry.count() * inner, 1)
