"""Sequences and optionals. The gradient of a sequence is a sequence, and that of an optional is that of its content."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, scalar, zeros_like
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.packing import joined
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.sequence import one_of
from onnx_autodiff.rules.registry import Grads, gradient_rule
from onnx_autodiff.shapes.sequences import drops_the_axis


@gradient_rule("Optional", "OptionalGetElement")
def optional(n: Call, g: Tensor) -> Tensor:
    return g


@gradient_rule("SequenceConstruct")
def sequence_construct(n: Call, g: Tensor) -> Grads:
    return [op.SequenceAt(g, index) for index in range(len(n.inputs))]


@gradient_rule("SequenceAt", wrt=[0])
def sequence_at(n: Call, g: Tensor) -> Tensor:
    sequence, position = n.inputs
    return one_of(g, _from_the_start(position, op.SequenceLength(sequence)), like=sequence)


@gradient_rule("SequenceInsert", wrt=[0, 1])
def sequence_insert(n: Call, g: Tensor) -> Grads:
    if (position := n.optional(2)) is None:
        return op.SequenceErase(g), op.SequenceAt(g, -1)
    position = _from_the_start(position, op.SequenceLength(g) - 1)
    return op.SequenceErase(g, position), op.SequenceAt(g, position)


@gradient_rule("SequenceErase", wrt=[0])
def sequence_erase(n: Call, g: Tensor) -> Tensor:
    sequence, given, remaining = n.inputs[0], n.optional(1), op.SequenceLength(g)
    position = remaining if given is None else _from_the_start(given, remaining + 1)
    return op.SequenceInsert(g, zeros_like(op.SequenceAt(sequence, position)), position)


@gradient_rule("SplitToSequence", wrt=[0])
def split_to_sequence(n: Call, g: Tensor) -> Tensor:
    return op.ConcatFromSequence(g, axis=n.int("axis"), new_axis=drops_the_axis(n))


@gradient_rule("ConcatFromSequence")
def concat_from_sequence(n: Call, g: Tensor) -> Tensor:
    axis = n.int("axis")
    if n.int("new_axis"):
        return op.SplitToSequence(g, axis=axis, keepdims=0)
    return op.SplitToSequence(g, joined(lambda item: dim(item, axis), n.inputs[0], ir.DataType.INT64), axis=axis)


def _from_the_start(position: Tensor, length: Tensor) -> Tensor:
    position = scalar(position.cast(ir.DataType.INT64))
    return op.Where(position < 0, position + length, position)
