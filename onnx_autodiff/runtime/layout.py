"""The arrays that a step model takes as data: their keys, shapes and types, and the axis that counts examples."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_autodiff.errors import AutodiffWarning, UsageError, list_names
from onnx_autodiff.graph.manifest import Examples
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes.infer import trusted_name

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

    def fitted(self, array: Array, examples_axis: int | None) -> Array:
        """With axes of size 1 added or dropped, as between a vector and a column. The elements keep their order."""
        if self.shape is None or array.ndim == len(self.shape):
            return array
        units = [axis for axis, size in enumerate(self.shape) if size == 1 and axis != examples_axis]
        spare = [axis for axis, size in enumerate(array.shape) if size == 1 and (axis or examples_axis is None)]
        if len(units) == len(self.shape) - array.ndim:
            return np.expand_dims(array, units)
        if len(spare) == array.ndim - len(self.shape):
            return array.squeeze(tuple(spare))
        return array[..., 0] if array.shape[len(self.shape) :] == (1,) else array


class Layout:
    """An input that has no axis of examples, such as a scalar, goes whole into every batch.

    Attributes:
        fixed: The only batch size that the model takes, if there is one.
        examples: Where they lie. While that is in doubt, no array is cut.
    """

    def __init__(self, inputs: Iterable[ir.Value], examples: Examples, defaults: Collection[str]) -> None:
        """`defaults` are the inputs that need not be fed."""
        self.fields = {name_of(value): Field.of(value) for value in inputs}
        self.examples, self._defaults = examples, defaults
        self._axes = {name: axis for name, axis in examples.axes.items() if name in self.fields}
        sizes = ((self.fields[name].shape or (None,) * (axis + 1))[axis] for name, axis in self._axes.items())
        self.fixed = size if isinstance(size := next(sizes, None), int) else None

    def selected(self, data: object, subject: str) -> Batch:
        """The arrays in `data` that the model takes. They are not copied."""
        if not isinstance(data, Mapping):
            raise UsageError(
                f"{subject} is a {type(data).__name__}. Give arrays by input name: {list_names(self.fields)}."
            )
        lacking, spare = [n for n in self.fields if n not in data], [n for n in data if n not in self.fields]
        if lacking:
            holds = f" and holds {list_names(spare)}" * bool(spare)
            raise UsageError(
                f"{subject} lacks {list_names(lacking)}{holds}. Its keys must be {', '.join(self.fields)}."
            )
        if unfed := [name for name in spare if name in self._defaults]:
            raise UsageError(
                f"{subject} holds {list_names(unfed)}, for which training takes the model's default. Leave it out."
            )
        if spare:
            warnings.warn(
                f"the model takes no {list_names(spare)}, so that is not read.", AutodiffWarning, stacklevel=2
            )
        return {name: np.asarray(data[name]) for name in self.fields}

    def checked(self, data: Batch, subject: str) -> Batch:
        """The arrays may hold any number of examples."""
        arrays = {name: self.fields[name].fitted(array, self._axes.get(name)) for name, array in data.items()}
        sizes: dict[str, tuple[str, int]] = {}
        for name, array in arrays.items():
            _check_values(array, self.fields[name].dtype, f"'{name}' in {subject}")
            self._check_shape(name, array.shape, sizes, subject)
        if not (count := self.count(arrays)):
            raise UsageError(f"{subject} holds no examples. Give at least one.")
        for name in self.examples.merged if self.examples.doubt is None else ():
            if arrays[name].shape[self._axes[name]] % count:
                raise UsageError(
                    f"'{name}' in {subject} does not have equally many entries for each of {count:,} examples."
                )
        return arrays

    def count(self, batch: Batch) -> int:
        return next((int(batch[name].shape[axis]) for name, axis in self._axes.items()), 1)

    def take(self, batch: Batch, examples: NDArray[np.intp] | slice) -> Batch:
        def rows(name: str) -> NDArray[np.intp] | slice:
            if name not in self.examples.merged:
                return examples
            order: Literal["C", "F"] = "F" if name in self.examples.interleaved else "C"
            entries = np.arange(batch[name].shape[self._axes[name]])
            return entries.reshape(self.count(batch), -1, order=order)[examples].ravel(order)

        return {
            name: array[(slice(None),) * self._axes[name] + (rows(name),)] if name in self._axes else array
            for name, array in batch.items()
            if name in self.fields
        }

    def converted(self, batch: Batch) -> Batch:
        return {**batch, **{name: np.asarray(batch[name], x.dtype, order="C") for name, x in self.fields.items()}}

    def _check_shape(self, name: str, shape: tuple[int, ...], sizes: dict[str, tuple[str, int]], subject: str) -> None:
        """`sizes` holds what each named dimension has been so far, and in which input."""
        declared, axis = self.fields[name].shape, self._axes.get(name)
        dims: list[Dim] = [
            *((None,) * max(len(shape), 0 if axis is None else axis + 1) if declared is None else declared)
        ]
        if axis is not None:
            dims[axis] = None if self.examples.doubt or name in self.examples.merged else "examples"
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
    return trusted_name(dim)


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
