"""The arrays that a step model takes as data: their keys, shapes and types, and the axis that counts examples."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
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
    def named_axis(self) -> int | None:
        return next((axis for axis, dim in enumerate(self.shape or ()) if "batch" in str(dim).lower()), None)

    def dim(self, axis: int) -> Dim:
        return self.shape[axis] if self.shape else None

    def axis_of(self, dim: Dim) -> int | None:
        """The last axis of floats holds features, whose number is the batch size only by chance."""
        dims = (self.shape or ())[: -1 if isinstance(dim, int) and self.dtype.kind == "f" else None]
        return dims.index(dim) if dim is not None and dim in dims else None


class Layout:
    """An input that has no axis of examples, such as a scalar, goes whole into every batch.

    Attributes:
        fixed: The only batch size that the model takes, if there is one.
    """

    def __init__(self, inputs: Iterable[ir.Value], added: Container[str], targets: Container[str]) -> None:
        """`added` are the inputs that the loss added, and `targets` those of them that are shaped after an output."""
        self._fields = {name_of(value): Field.of(value) for value in inputs}
        arrays = {name: field for name, field in self._fields.items() if field.shape != ()}
        own = [name for name in arrays if name not in added] or list(arrays)
        wanted = [name for name in arrays if name in targets]
        axes = _axes_of_examples(arrays, own, wanted)
        sizes = {name: size if isinstance(size := arrays[name].dim(axis), int) else None for name, axis in axes.items()}
        own_sizes = [sizes[name] for name in own if name in sizes]
        self.fixed = None if None in own_sizes else max(own_sizes, key=own_sizes.count, default=None)
        self._axes = {name: axes[name] for name, size in sizes.items() if size in (None, self.fixed)}
        if self.fixed and any(name not in self._axes for name in wanted):
            # Shuffling the other inputs would part them from this target, so the data is one example.
            self.fixed, self._axes = None, {}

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


def _axes_of_examples(fields: Mapping[str, Field], own: list[str], targets: list[str]) -> dict[str, int]:
    """The axis named as the batch, else the one that is as long as the targets, else the first."""
    axes = {name: field.named_axis or 0 for name, field in fields.items()}
    batch = next((fields[name].dim(axes[name]) for name in targets or own), None)
    if isinstance(batch, int) and any(fields[name].dim(axes[name]) == batch for name in own):
        return axes
    for name, field in fields.items():
        if field.named_axis is None:
            axes[name] = field.axis_of(batch) or 0
    # A size that lies across the examples in one input, such as a sequence's length, counts them in no other.
    across = {dim for name in own if fields[name].dim(axes[name]) == batch for dim in fields[name].shape or ()}
    lengths = {dim for dim in across - {batch} if isinstance(dim, str)} if batch is not None else set()
    return {name: axis for name, axis in axes.items() if fields[name].dim(axis) not in lengths}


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
