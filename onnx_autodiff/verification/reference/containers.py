"""Sequences, which are lists, and optionals, which are their content or None."""

from __future__ import annotations

import numpy as np

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.reference.registry import kernel
from onnx_autodiff.verification.values import Datum


@kernel("Identity", "Optional", "OptionalGetElement")
def identity(n: Attributes, content: Datum = None) -> Datum:
    return content


@kernel("OptionalHasElement")
def has_element(n: Attributes, content: Datum = None) -> Array:
    return np.array(content is not None)


@kernel("SequenceEmpty", "SequenceConstruct")
def construct(n: Attributes, *items: Array) -> list[Array]:
    return list(items)


@kernel("SequenceLength")
def length(n: Attributes, items: list[Array]) -> Array:
    return np.array(len(items), np.int64)


@kernel("SequenceAt")
def at(n: Attributes, items: list[Array], position: Array) -> Array:
    return items[int(position.item())]


@kernel("SequenceInsert")
def insert(n: Attributes, items: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    index = len(items) if position is None else position.item()
    return [*items[:index], item, *items[index:]]


@kernel("SequenceErase")
def erase(n: Attributes, items: list[Array], position: Array | None = None) -> list[Array]:
    rest = list(items)
    del rest[-1 if position is None else position.item()]
    return rest


@kernel("ConcatFromSequence")
def concatenate(n: Attributes, items: list[Array]) -> Array:
    return np.stack(items, n.int("axis")) if n.int("new_axis") else np.concatenate(items, n.int("axis"))
