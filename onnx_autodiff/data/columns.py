"""Columns of numbers, as the inputs of a model for tables."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnx_autodiff.data.cells import Numbers, list_in
from onnx_autodiff.data.encoder import Encoder, Inputs
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.tensors import Array


class ColumnEncoder(Encoder[Array]):
    """The numbers of a row fill the inputs in their order, as they are."""

    def __init__(self, inputs: Inputs) -> None:
        if vague := [name for name, fed in inputs.items() if None in fed.shape[1:] or fed.dtype.kind not in "biuf"]:
            raise UsageError(f"'{vague[0]}' is no fixed count of numbers for each example. Use `grad` and `fit`.")
        self._shapes = {name: tuple(size or 1 for size in fed.shape[1:]) for name, fed in inputs.items()}
        self._ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        self._numbers_of = functools.cache(Numbers)

    def read(self, table: Table, row: Row, columns: Sequence[str]) -> Array:
        read = functools.partial(self._numbers_of(table, tuple(columns)).read, place=row.place)
        numbers = [read(cell, column=name) for name in columns for cell in list_in(row[name]) or [row[name]]]
        if len(numbers) != self._ends[-1]:
            listed = ", ".join(columns[:12]) + ", ..." * (len(columns) > 12)
            raise row.fault(
                f"the model takes {self._ends[-1]:,} numbers, and {listed} hold {len(numbers):,}. "
                "Name the model's columns in its order, as in --column features=a,b,c"
            )
        return np.array(numbers)

    def arrays(self, items: Sequence[Array]) -> dict[str, Array]:
        parts = np.split(np.stack(items), self._ends[:-1], axis=1)
        return {name: part.reshape(len(items), *shape) for (name, shape), part in zip(self._shapes.items(), parts)}
