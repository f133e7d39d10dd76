"""The arrays that a step model takes as data: their keys, shapes and types, and the axis that counts examples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_autodiff.engine.diagnosis import some
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array

Batch = Mapping[str, Array]
Dim = int | str | None

_NUMBERS = "biuf"
_SCANNED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Field:
    dtype: np.dtype[Any]
    shape: tuple[Dim, ...] | None

    @classmethod
    def of(cls, value: ir.Value) -> Field:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in _NUMBERS:
            raise UsageError(f"'{value.name}' is no tensor of NumPy's numbers. Train this model with the plain loop.")
        return cls(value.type.dtype.numpy(), None if value.shape is None else tuple(map(_dim, value.shape)))

    @property
    def axis(self) -> int:
        """The first axis, unless another is named as the batch."""
        return next((axis for axis, dim in enumerate(self.shape or ()) if "batch" in str(dim).lower()), 0)

    @property
    def size(self) -> int | None:
        """Along that axis, if it is fixed."""
        return size if self.shape and isinstance(size := self.shape[self.axis], int) else None


class Layout:
    """An input that has no axis of examples, such as a scalar, goes whole into every batch.

    Attributes:
        fixed: The only batch size that the model takes, if there is one.
    """

    def __init__(self, inputs: Iterable[ir.Value], targets: Iterable[str]) -> None:
        self._fields = {name_of(value): Field.of(value) for value in inputs}
        arrays = {name: field for name, field in self._fields.items() if field.shape != ()}
        sizes = [arrays[name].size for name in [name for name in arrays if name not in targets] or arrays]
        self.fixed = None if None in sizes else max(sizes, key=sizes.count, default=None)
        self._axes = {name: field.axis for name, field in arrays.items() if field.size in (None, self.fixed)}

    def checked(self, data: object, subject: str) -> Batch:
        """`data` as arrays, which are not copied. They may hold any number of examples."""
        if not isinstance(data, Mapping):
            raise UsageError(f"{subject} is a {type(data).__name__}. Give arrays by input name: {some(self._fields)}.")
        lacking, unknown = [n for n in self._fields if n not in data], [n for n in data if n not in self._fields]
        if lacking or unknown:
            faults = [f"{verb} {some(names)}" for verb, names in (("lacks", lacking), ("holds", unknown)) if names]
            raise UsageError(f"{subject} {' and '.join(faults)}. Its keys must be {', '.join(self._fields)}.")
        arrays = {name: np.asarray(data[name]) for name in self._fields}
        sizes: dict[str, tuple[str, int]] = {}
        for name, array in arrays.items():
            _check_values(array, self._fields[name].dtype, f"'{name}' in {subject}")
            self._check_shape(name, array.shape, sizes, subject)
        if not self.count(arrays):
            raise UsageError(f"{subject} holds no examples. Give at least one.")
        return arrays

    def count(self, batch: Batch) -> int:
        return next((int(batch[name].shape[axis]) for name, axis in self._axes.items()), 1)

    def take(self, batch: Batch, examples: slice | NDArray[np.intp]) -> Batch:
        return {
            name: array[(slice(None),) * self._axes[name] + (examples,)] if name in self._axes else array
            for name, array in batch.items()
        }

    def converted(self, batch: Batch) -> Batch:
        return {name: np.asarray(array, self._fields[name].dtype, order="C") for name, array in batch.items()}

    def _check_shape(self, name: str, shape: tuple[int, ...], sizes: dict[str, tuple[str, int]], subject: str) -> None:
        """`sizes` holds what each named dimension has been so far, and in which input."""
        declared = self._fields[name].shape
        dims: list[Dim] = [*((None,) * max(len(shape), 1) if declared is None else declared)]
        if name in self._axes:
            dims[self._axes[name]] = "examples"
        if len(dims) != len(shape) or any(isinstance(dim, int) and dim != size for dim, size in zip(dims, shape)):
            wanted = ", ".join("?" if dim is None else str(dim) for dim in dims)
            raise UsageError(f"'{name}' in {subject} has shape {list(shape)}, but the model takes [{wanted}].")
        for dim, size in zip(dims, shape):
            if isinstance(dim, str) and (first := sizes.setdefault(dim, (name, size)))[1] != size:
                raise UsageError(f"'{name}' in {subject} has {size:,} {dim}, but '{first[0]}' has {first[1]:,}.")


def _dim(dim: int | ir.SymbolicDim) -> Dim:
    """Some exporters write -1 or ? for sizes that need not be equal."""
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in (None, "", "?") else str(dim.value)


def _check_values(array: Array, wanted: np.dtype[Any], subject: str) -> None:
    """A float may lose precision. Nothing else may be lost."""
    if array.dtype.kind not in _NUMBERS:
        raise UsageError(f"{subject} holds {array.dtype.name} values, but the model takes {wanted}. Convert them.")
    if np.can_cast(array.dtype, wanted):
        return
    for piece in np.nditer(array, ("external_loop", "buffered", "zerosize_ok"), buffersize=_SCANNED_AT_ONCE):
        given = np.asarray(piece)
        with np.errstate(all="ignore"):
            result = given.astype(wanted)
        lost = np.isinf(result) & np.isfinite(given) if wanted.kind == "f" else result != given
        if lost.any():
            raise UsageError(f"{subject} holds {given[lost][0]}, which does not fit the model's {wanted}.")
