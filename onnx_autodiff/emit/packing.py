"""A sequence or an optional as a few plain tensors, and back. Neither can be stacked or put in a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_autodiff.emit.arrays import count, product, rank_of, reshape, shape_of, vector
from onnx_autodiff.emit.control import if_else, loop, map_sequences
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.shapes.facts import Facts, Kind
from onnx_autodiff.shapes.sequences import unwrapped

INT64 = ir.DataType.INT64


def content_or_nothing(optional: Tensor, change: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """What an optional holds, or an empty tensor or sequence."""

    def nothing() -> list[Tensor]:
        is_tensor = optional.facts.kind is Kind.OPTIONAL
        return [constant([], optional.dtype) if is_tensor else op.SequenceEmpty(dtype=optional.dtype)]

    return if_else(op.OptionalHasElement(optional), lambda: [change(op.OptionalGetElement(optional))], nothing)[0]


def pack(x: Tensor) -> list[Tensor]:
    if x.facts.kind is Kind.TENSOR:
        return [x]
    if x.facts.kind is not Kind.SEQUENCE:
        return [op.OptionalHasElement(x), *pack(content_or_nothing(x))]
    elements = joined(lambda element: reshape(element, count(element)), x, x.dtype)
    return [elements, joined(shape_of, x, INT64), joined(rank_of, x, INT64)]


def unpack(parts: Sequence[Tensor], facts: Facts) -> Tensor:
    if facts.kind is Kind.TENSOR:
        return parts[0]
    if facts.kind is not Kind.SEQUENCE:
        inner = unwrapped(facts)
        absent = ir.AttrTypeProto("type", ir.TypeAndShape(inner.ir_type(), None))
        return if_else(parts[0], lambda: [op.Optional(unpack(parts[1:], inner))], lambda: [op.Optional(type=absent)])[0]
    elements, sizes, ranks = parts

    def step(i: Tensor, carries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        items, element_start, size_start = carries
        size_end = size_start + op.Gather(ranks, i)
        element_end = element_start + product(sizes[size_start:size_end])
        item = reshape(elements[element_start:element_end], sizes[size_start:size_end])
        return [op.SequenceInsert(items, item), element_end, size_end], []

    (items, _, _), _ = loop(count(ranks), [op.SequenceEmpty(dtype=facts.dtype), vector(0), vector(0)], step)
    return items


def joined(function: Callable[[Tensor], Tensor], sequence: Tensor, dtype: ir.DataType) -> Tensor:
    """The vectors that `function` gives for the elements, end to end."""
    # ConcatFromSequence fails on an empty sequence.
    vectors = op.SequenceInsert(map_sequences(function, sequence, dtype=dtype), constant([], dtype))
    return op.ConcatFromSequence(vectors, axis=0)
