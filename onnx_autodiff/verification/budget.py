"""How much work `verify` will do for a model. It grows with the bytes given, so a tiny file cannot ask for much."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.scopes import all_nodes
from onnx_autodiff.graph.tensors import all_tensors
from onnx_autodiff.verification.values import Datum, tensors_in

BASE_ELEMENTS, ELEMENTS_PER_BYTE = 1 << 23, 2000
STEP_ELEMENTS = 64  # The record of one run of a node takes as much memory as this many numbers.

_NODE_BYTES = 16
_DERIVED_FACTOR = 8
_SECONDS, _ELEMENTS_PER_SECOND = 10, 2_000_000


@dataclass(frozen=True)
class Budget:
    """For one run of a model."""

    elements: int
    model: str = "source"

    @classmethod
    def of(cls, model: ir.Model, given: Iterable[Datum]) -> Budget:
        size = sum(tensor.nbytes for tensor in all_tensors(model)) + _NODE_BYTES * len(all_nodes(model))
        size += sum(array.nbytes for datum in given for array in tensors_in(datum))
        return cls(BASE_ELEMENTS + ELEMENTS_PER_BYTE * size)

    def for_derived(self) -> Budget:
        return Budget(_DERIVED_FACTOR * self.elements, "derived model")

    @property
    def bytes(self) -> int:
        return min(8 * self.elements, 1 << 62)

    @property
    def seconds(self) -> float:
        return _SECONDS + self.elements / _ELEMENTS_PER_SECOND

    def check(self, elements: float) -> None:
        if elements > self.elements:
            raise self.exceeded()

    def exceeded(self, *, in_time: bool = False) -> UsageError:
        amount = f"{self.seconds:.0f} seconds" if in_time else f"{self.elements:,} numbers"
        return UsageError(
            f"one run of the {self.model} takes more than {amount}, which is the limit for a model of its size. "
            "Give real inputs with --data: the limit grows with them."
        )
