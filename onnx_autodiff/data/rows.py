"""Rows of named cells, whatever file they come from."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_autodiff.errors import FileError


@dataclass(frozen=True)
class Row:
    """`cells` go by `key_of` their columns. `place` is where a user would look for it."""

    place: str
    cells: Mapping[str, Any]

    def __getitem__(self, column: str) -> Any:
        """A cell that must not be empty."""
        cell = self.cells.get(key_of(column))
        if cell is None or cell != cell or (isinstance(cell, str) and not cell.strip()):
            raise self.fault(f"'{column}' has no value. Fill it in, or remove the row")
        return cell

    def fault(self, message: str) -> FileError:
        return FileError(f"{self.place}: {message}.")


@dataclass(frozen=True, eq=False)
class Table:
    """`rows` reads the file from its start. `delimiter` is that of a CSV file."""

    path: Path
    columns: Sequence[str]
    rows: Callable[[], Iterator[Row]]
    delimiter: str = ""

    def __contains__(self, column: str) -> bool:
        return key_of(column) in map(key_of, self.columns)

    def file_in(self, row: Row, column: str, kind: str) -> str | bytes:
        """Its path, which counts from the table's own folder, or its contents."""
        cell = row[column]
        cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
        if not isinstance(cell, str | bytes):
            raise row.fault(f"'{column}' holds no {kind}. Give the path of one")
        if isinstance(cell, bytes):
            return cell
        return str(self.path / cell if self.path.is_dir() else self.path.parent / cell.replace("\\", os.sep))


@functools.cache
def key_of(column: str) -> str:
    """Equal for the ways in which people write one name."""
    return re.sub(r"[\s_-]+", "_", column.strip()).casefold()
