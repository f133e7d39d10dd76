"""What every kernel for a part of a graph has."""

from __future__ import annotations

import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.shapes.facts import MAX_CONTENT, Kind, facts_of

MOST_AXES, MOST_TENSORS = 8, 24  # As in operators.c
IS_TUNED = platform.machine().lower() in ("x86_64", "amd64")  # Elsewhere, onnxruntime's products may be the faster.


@dataclass(frozen=True, eq=False)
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

    @classmethod
    def calling(cls, kind: str, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], call: str) -> Kernel:
        """One that only calls a function of its C file."""
        return cls(kind, nodes, inputs, nodes[-1].outputs, f"static Status SELF(Call *call) {{ return {call}; }}")


def is_small(value: ir.Value) -> bool:
    """Such a value may hold sizes or settings, which onnxruntime must be able to follow."""
    shape = facts_of(value).static_shape
    return shape is not None and math.prod(shape) <= MAX_CONTENT


def is_numeric(value: ir.Value) -> bool:
    facts = facts_of(value)
    return facts.kind is Kind.TENSOR and facts.dtype not in (ir.DataType.UNDEFINED, ir.DataType.STRING)


def has_port(value: ir.Value) -> bool:
    """Whether a kernel can work along its axes."""
    return is_numeric(value) and (rank := facts_of(value).rank) is not None and rank <= MOST_AXES
