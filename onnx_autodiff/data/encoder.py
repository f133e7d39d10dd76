"""What turns the cells of a row into a model's inputs."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from onnx_autodiff.data.model_folders import ModelFolder
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.graph.tensors import Array

Item = TypeVar("Item")


@dataclass(frozen=True)
class Input:
    """A size is None unless it is fixed."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


Inputs = Mapping[str, Input]


class Encoder(abc.ABC, Generic[Item]):
    """Each row is read once, into a small item. Only a batch of items becomes arrays."""

    truncated = 0
    can_pad = True

    @abc.abstractmethod
    def read(self, table: Table, row: Row, columns: Sequence[str]) -> Item: ...

    @abc.abstractmethod
    def arrays(self, items: Sequence[Item]) -> dict[str, Array]: ...

    def tokens_to_learn(self, items: Sequence[Item], ignored: int) -> Array | None:
        """The labels, if the items are texts that a model should write."""
        return None

    def length(self, item: Item) -> int:
        return 1

    def check_suits(self, teacher: ModelFolder) -> None:
        """Refuse a teacher whose own files prepare the data in another way, since it will get the same arrays."""

    def notes(self) -> list[str]:
        """What was assumed or cut, for the user."""
        return []

    def files(self) -> dict[str, bytes]:
        """Those from which the tuned model's data can be prepared in the same way."""
        return {}
