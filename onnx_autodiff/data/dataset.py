"""Examples that become arrays only batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnx_autodiff.graph.tensors import Array


@dataclass(frozen=True)
class Dataset:
    """They have been checked already.

    Attributes:
        lengths: Of each example. Batches are made of similar ones, since each is padded to its longest.
        batch: The arrays for these examples, by input name. It is called from a thread of its own.
        digest: Changes with the examples, so that a resumed run can tell.
    """

    lengths: Array
    batch: Callable[[Array], Mapping[str, Array]]
    digest: str

    def __len__(self) -> int:
        return len(self.lengths)

    def part(self, examples: Array) -> Dataset:
        return Dataset(self.lengths[examples], lambda own: self.batch(examples[own]), self.digest)
