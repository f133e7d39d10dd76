"""Cutting a data set into batches."""

from __future__ import annotations

import abc
import itertools
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from onnx_autodiff.errors import AutodiffWarning, FileError, UsageError
from onnx_autodiff.graph.load import PathLike
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.stepper import Stepper

DataLike = PathLike | Mapping[str, ArrayLike] | Iterable[Mapping[str, ArrayLike]]

_BATCH_SIZE = 32


class Batches(abc.ABC):
    """`length` is the number in an epoch, if that is known. `identity` must not change in a resumed run."""

    length: int | None
    identity: dict[str, object]

    @abc.abstractmethod
    def shares(
        self, ranks: Ranks, *, start: int = 0, order: Iterable[int] | None = None
    ) -> Iterator[tuple[Batch, int]]:
        """This rank's part of each batch from `start` on, and the examples in it. `order` seeds a shuffle."""


def batches_of(data: DataLike, subject: str, stepper: Stepper, size: int | None, ranks: int = 1) -> Batches:
    """Each batch will be shared by that many ranks."""
    fixed = stepper.layout.fixed and stepper.layout.fixed * ranks
    if size is not None and size < 1:
        raise UsageError(f"--batch-size must be 1 or more, not {size}.")
    if fixed and size not in (None, fixed):
        each = f" on each of {ranks} ranks" * (ranks > 1)
        raise UsageError(f"the model takes batches of {stepper.layout.fixed}{each}. Give --batch-size {fixed}.")
    if isinstance(data, str | os.PathLike):
        data, subject = read_arrays(Path(data)), str(data)
    if isinstance(data, Mapping):
        size = fixed or size or _BATCH_SIZE
        return _Arrays(stepper.checked(data, subject, size), subject, stepper, size)
    if not isinstance(data, Iterable):
        raise UsageError(f"{subject} is a {type(data).__name__}. Give a path, arrays by input name, or batches.")
    return _Stream(data, subject, stepper, fixed)


def read_arrays(path: Path) -> Batch:
    """A folder's files are mapped, so they may be larger than memory."""
    try:
        if not path.is_dir():
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        files = {file.relative_to(path).with_suffix("").as_posix(): file for file in sorted(path.rglob("*.npy"))}
        return {name: np.lib.format.open_memmap(file, "r") for name, file in files.items()}
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, MemoryError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Save plain arrays with numpy.savez, or with numpy.save in a folder"
        raise FileError(f"cannot read {path}: {str(error).rstrip('.')}. {remedy}.") from error


class _Arrays(Batches):
    def __init__(self, arrays: Batch, subject: str, stepper: Stepper, size: int) -> None:
        self._arrays, self._layout, self._size = arrays, stepper.layout, size
        self._count = self._used = self._layout.count(arrays)
        if self._layout.fixed and (short := self._count % size):
            if self._count < size:
                raise UsageError(f"{subject} holds {self._count} examples, and the model takes {size} at a time.")
            _warn_of_short_batch(subject, short, size)
            self._used -= short
        self.length = -(-self._used // size)
        self.identity = {"number of examples": self._count, "--batch-size": size}

    def shares(
        self, ranks: Ranks, *, start: int = 0, order: Iterable[int] | None = None
    ) -> Iterator[tuple[Batch, int]]:
        examples = np.arange(self._count) if order is None else np.random.default_rng([*order]).permutation(self._count)
        for first in range(start * self._size, self._used, self._size):
            batch = examples[first : first + self._size]
            own = batch[ranks.share(len(batch))]
            yield self._layout.take(self._arrays, own), len(own)


class _Stream(Batches):
    """Batches as the caller made them, in the caller's order."""

    def __init__(self, batches: Iterable[object], subject: str, stepper: Stepper, fixed: int | None) -> None:
        self._batches, self._subject, self._stepper, self._fixed = batches, subject, stepper, fixed
        try:
            self.length = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # PyTorch's DataLoader has a length only if its data set does.
            self.length = None
        self.identity = {"number of batches": self.length}

    def shares(
        self, ranks: Ranks, *, start: int = 0, order: Iterable[int] | None = None
    ) -> Iterator[tuple[Batch, int]]:
        layout = self._stepper.layout
        for batch in itertools.islice(self._usable(), start, None):
            own = ranks.share(layout.count(batch))
            yield layout.take(batch, own), own.stop - own.start

    def _usable(self) -> Iterator[Batch]:
        is_empty = True
        for number, given in enumerate(self._batches, 1):
            batch = self._stepper.checked(given, f"batch {number:,} of {self._subject}")
            if self._fixed and (count := self._stepper.layout.count(batch)) < self._fixed:
                _warn_of_short_batch(self._subject, count, self._fixed)
            else:
                is_empty = False
                yield batch
        if is_empty:
            raise UsageError(f"{self._subject} gave no batch. Give a list, or what can be iterated for each epoch.")


def _warn_of_short_batch(subject: str, count: int, size: int) -> None:
    message = f"the model takes only batches of {size}, so a batch of {count} in {subject} is left out."
    warnings.warn(message, AutodiffWarning, stacklevel=2)
