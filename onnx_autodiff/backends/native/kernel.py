"""What every kernel for a part of a graph has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.shapes.facts import MAX_CONTENT, facts_of

MOST_AXES, MOST_TENSORS = 8, 24  # As in operators.c


@dataclass(frozen=True)
class Kernel:
    """It takes the place of `nodes`, and stands where the last of them did.

    Attributes:
        kind: Its name in a report, which also is that of the C file that it needs.
        source: C that defines `Status SELF(Call *)`. Other names that it defines start with SELF too.
    """

    kind: str
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    source: str


def is_small(value: ir.Value) -> bool:
    """Such a value may hold sizes or settings, which onnxruntime must be able to follow."""
    shape = facts_of(value).static_shape
    return shape is not None and math.prod(shape) <= MAX_CONTENT
