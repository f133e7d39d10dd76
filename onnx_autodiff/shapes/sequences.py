"""Facts of sequences and optionals."""

from __future__ import annotations

import functools
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.shapes.dims import fresh
from onnx_autodiff.shapes.facts import RAGGED, Facts, Kind, facts_of, join, of_type
from onnx_autodiff.shapes.infer import Site, shape_rule

_UNWRAPPED = {Kind.OPTIONAL: Kind.TENSOR, Kind.OPTIONAL_SEQUENCE: Kind.SEQUENCE}


def sequence_of(element: Facts) -> Facts:
    return Facts(element.dtype, element.shape, kind=Kind.SEQUENCE)


def element_of(container: Facts) -> Facts:
    """A tensor taken out of a sequence or an optional."""
    return container.shaped(container.shape and [fresh() if dim == RAGGED else dim for dim in container.shape])


def unwrapped(facts: Facts) -> Facts:
    """What an optional holds. Any other value is its own content."""
    if facts.kind not in _UNWRAPPED:
        return facts
    return element_of(facts) if facts.kind is Kind.OPTIONAL else Facts(facts.dtype, facts.shape, kind=Kind.SEQUENCE)


@shape_rule("SequenceEmpty")
def sequence_empty(n: Site) -> Facts:
    return Facts(ir.DataType(n.int("dtype", ir.DataType.FLOAT)), kind=Kind.SEQUENCE, is_empty=True)


@shape_rule("SequenceConstruct")
def sequence_construct(n: Site) -> Facts:
    return functools.reduce(join, map(sequence_of, n.inputs))


@shape_rule("SequenceInsert")
def sequence_insert(n: Site) -> Facts:
    return join(n.inputs[0], sequence_of(n.inputs[1]))


@shape_rule("SequenceErase")
def sequence_erase(n: Site) -> Facts:
    return n.inputs[0]


@shape_rule("SequenceAt")
def sequence_at(n: Site) -> Facts:
    return element_of(n.inputs[0])


def drops_the_axis(n: Attributes) -> bool:
    """For SplitToSequence. Unlike the standard, onnxruntime also heeds `keepdims` beside a single size."""
    split = n.node.inputs[1] if len(n.node.inputs) > 1 else None
    if n.int("keepdims") or split is None:
        return not n.int("keepdims")
    if facts_of(split).rank is None:
        raise Unsupported("it has keepdims=0 and sizes of unknown rank")
    return facts_of(split).rank == 0


@shape_rule("SplitToSequence")
def split_to_sequence(n: Site) -> Facts:
    x, split = n.inputs[0], n.optional(1)
    if x.shape is None:
        return sequence_of(x)
    axis = range(len(x.shape))[n.int("axis")]
    middle = [] if drops_the_axis(n) else [1] if split is None else [RAGGED]
    return sequence_of(x.shaped([*x.shape[:axis], *middle, *x.shape[axis + 1 :]]))


@shape_rule("ConcatFromSequence")
def concat_from_sequence(n: Site) -> Facts:
    element = element_of(n.inputs[0])
    if element.shape is None:
        return element
    is_stacked = n.int("new_axis")
    axis = range(len(element.shape) + is_stacked)[n.int("axis")]
    return element.shaped([*element.shape[:axis], fresh(), *element.shape[axis + 1 - is_stacked :]])


@shape_rule("Optional")
def optional(n: Site) -> Facts:
    inner = n.inputs[0] if n.inputs else replace(of_type(n.node.attributes["type"].value.type), is_empty=True)
    return replace(inner, kind=Kind.OPTIONAL if inner.kind is Kind.TENSOR else Kind.OPTIONAL_SEQUENCE, content=None)


@shape_rule("OptionalGetElement")
def optional_get_element(n: Site) -> Facts:
    return unwrapped(n.inputs[0])
