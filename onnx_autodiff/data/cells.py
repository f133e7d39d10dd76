"""What a cell stands for: a number, a name, or a list of names."""

from __future__ import annotations

import ast
import contextlib
import decimal
import functools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from onnx_autodiff.data.rows import Row, Table, key_of
from onnx_autodiff.errors import FileError

_LARGEST = 3.4e38  # Of float32
_TRUTHS = {"true": 1.0, "false": 0.0}
_NUMPY_GAP = re.compile(r"""(?<=['"])\s+(?=['"])|(?<=[\d.e])\s+(?=[-\dTF][^'"]*$)""")  # It writes no commas.
_NO_VALUE = ("nan", "null", "n/a", "#n/a", "<na>")
# By the decimal mark
_NUMBERS = {
    mark: re.compile(rf"[-+]?(\d+|[1-9]\d?\d?([{other} '’]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][-+]?\d+)?")  # noqa: RUF001
    for mark, other in (".,", ",.")
}


def readings(text: str) -> dict[str, float]:
    """The number that `text` is, for each decimal mark with which it is one."""
    text = unicodedata.normalize("NFKC", text.strip()).replace("\N{MINUS SIGN}", "-")
    return {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(mark, "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text)
    }


class Numbers:
    """Reads numbers as the file writes them. Whether 1,234 is about one depends on the file's other numbers."""

    def __init__(self, table: Table, columns: Sequence[str]) -> None:
        """`columns` are those that hold numbers."""
        self._table, self._keys = table, list(map(key_of, columns))

    def read(self, cell: Any, place: str, column: str) -> float:
        if isinstance(cell, str):
            found = readings(cell)
            if len(set(found.values())) > 1 and (found := self._settled(found, cell)) == {}:
                remedy = "Write the numbers without a thousands separator, and with a decimal point"
                raise FileError(f"{place}: {cell} in '{column}' may be a fraction or thousands. {remedy}.")
            number = next(iter(found.values()), _TRUTHS.get(cell.strip().lower(), math.nan))
        else:
            number = float(cell) if isinstance(cell, int | float | decimal.Decimal) else math.nan
        if not abs(number) < _LARGEST:
            raise FileError(f"{place}: '{column}' holds {str(cell)[:40]!r}, which is no usable number. Correct it.")
        return number

    def _settled(self, found: dict[str, float], cell: str) -> dict[str, float]:
        usual = "," if self._table.delimiter == ";" else "."
        shown = self._marks_in_use if self._table.delimiter else set()  # JSON and Parquet have numbers of their own.
        marks = shown or ({usual} if usual in cell else set())
        return {mark: found[mark] for mark in marks} if len(marks) == 1 else {}

    @functools.cached_property
    def _marks_in_use(self) -> set[str]:
        cells = (cell for row in self._table.rows() for cell in map(row.cells.get, self._keys) if cell)
        return {mark for found in map(readings, cells) if len(found) == 1 for mark in found}


def name_in(cell: Any, row: Row, column: str) -> str:
    """Equal for 1, 1.0 and "1", and for the ways in which Unicode spells one letter."""
    name = unicodedata.normalize("NFC", str(cell).strip())
    if cell is None or isinstance(cell, dict | list) or not name or name.lower() in _NO_VALUE:
        raise row.fault(f"'{column}' holds {name[:40]!r}, which is no label. Fill it in, or remove the row")
    return name.lower() if name.lower() in _TRUTHS else re.sub(r"^(-?\d+)[.,]00?$", r"\1", name)


def list_in(cell: Any) -> list[Any] | None:
    """A CSV file holds a list as Python, NumPy or JSON writes it."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell if "," in cell else _NUMPY_GAP.sub(", ", cell))
    return cell if isinstance(cell, list) else None
