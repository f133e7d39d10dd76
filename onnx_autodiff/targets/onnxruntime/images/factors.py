"""Marks around the nodes of a convolution, by which `Trainer` can put one kernel in their place.

The input, the filters and the result are the factors of one sum. Each, or its gradient, follows from the other two.
A MaxPool is such a sum too, whose filters are the choices that its windows made.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from enum import StrEnum, auto
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.marks import FACTOR, LANDMARK, PRODUCT
from onnx_autodiff.graph.scopes import input_of, producer_of, reads
from onnx_autodiff.graph.traits import SHAPE_READERS
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.targets.onnxruntime.images.geometry import Axis, Geometry

POOLING = 0  # In place of a number of groups


class Factor(StrEnum):
    INPUT, FILTERS, RESULT = auto(), auto(), auto()


class Product(NamedTuple):
    """If it is depthwise, the images among the `factors` have their channels first, and then their examples."""

    lacking: Factor
    factors: Mapping[Factor, ir.Value]
    axes: Sequence[Axis]
    group: int

    @property
    def is_depthwise(self) -> bool:
        return self.group > 1

    @property
    def operands(self) -> list[ir.Value]:
        return [self.factors[factor] for factor in Factor if factor is not self.lacking]


def marked(formula: Callable[..., Tensor], factors: Mapping[Factor, Tensor], geometry: Geometry) -> Tensor:
    """The `formula` of two `factors`."""
    result = formula(*(_mark(x, FACTOR, factor.value) for factor, x in factors.items()))
    return _mark(result, PRODUCT, json.dumps([geometry.group, *map(astuple, geometry.axes)]))


def marked_product(end: ir.Node) -> Product | None:
    """None unless the marks are whole. A later transform may have cut through them."""
    if PRODUCT not in end.metadata_props or end.op_type != "Identity":
        return None

    def sources(value: ir.Value) -> Sequence[ir.Value]:
        node = value.producer()
        return () if node is None or node.op_type in SHAPE_READERS or FACTOR in node.metadata_props else reads(node)

    values = closure([input_of(end)], sources)
    marks = [node for value in values if (node := value.producer()) and FACTOR in node.metadata_props]
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        factors = {Factor(node.metadata_props[FACTOR]): input_of(node) for node in marks}
        (lacking,) = set(Factor) - factors.keys()
        group, *axes = json.loads(end.metadata_props[PRODUCT])
        if len(marks) == 2 and all(value.producer() or value.is_initializer() for value in values):
            return Product(lacking, factors, [Axis(*map(int, axis)) for axis in axes], int(group))
    return None


def _mark(x: Tensor, key: str, text: str) -> Tensor:
    """The gradients share their copy of a factor, and so also what they both compute from it."""
    copy = op.Identity(x)
    producer_of(copy.value).metadata_props.update({LANDMARK: "", key: text})
    return copy
