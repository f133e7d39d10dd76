"""A list on disk, for what may be larger than memory."""

from __future__ import annotations

import pickle
import tempfile
import threading
import weakref
from array import array
from typing import Generic, TypeVar

from onnx_autodiff.errors import FileError

_Item = TypeVar("_Item")


class Spill(Generic[_Item]):
    """Its file has no name, so nothing else can write to it, and nothing is left of it."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115 (it lives as long as this)
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def size(self) -> int:
        """In bytes."""
        return self._ends[-1]

    def append(self, item: _Item) -> None:
        with self._lock:
            try:
                self._file.seek(self.size)
                pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            except OSError as error:
                place = tempfile.gettempdir()
                raise FileError(f"cannot write in {place}: {error.strerror}. Set TMPDIR to another place.") from error
            self._ends.append(self._file.tell())

    def __getitem__(self, index: int) -> _Item:
        with self._lock:
            self._file.seek(self._ends[index])
            item: _Item = pickle.load(self._file)
        return item
