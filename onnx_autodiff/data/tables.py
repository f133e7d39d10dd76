"""Opening CSV, TSV, JSON Lines and Parquet files. Their rows are read one by one."""

from __future__ import annotations

import contextlib
import csv
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from onnx_autodiff.data.extras import importing
from onnx_autodiff.data.image_folders import image_folder
from onnx_autodiff.data.rows import Row, Table, key_of
from onnx_autodiff.errors import FileError, UsageError

_DELIMITERS = ",;\t|"
_FIRST_ROWS = 100  # In which the header is looked for
_LONGEST_CELL = 2**31 - 1
_ROWS_AT_ONCE = 256
_UNREAD = (".xls", ".xlsx", ".ods", ".numbers", ".zip", ".gz", ".npy", ".npz")


def open_table(path: Path, expected: Collection[str], encoding: str | None) -> Table:
    """The `expected` names of columns tell a header from a title above it."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return image_folder(path)
    if suffix in _UNREAD:
        raise UsageError(f"{path} is no CSV, TSV, JSON Lines or Parquet file. Save it as one, or give arrays to `fit`.")
    if suffix in (".parquet", ".pq"):
        table = _parquet(path)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        table = _json_lines(path, encoding)
    else:
        table = _delimited(path, set(map(key_of, expected)), encoding)
    for key, count in Counter(map(key_of, table.columns)).items():
        if count > 1:
            raise FileError(f"{path} has {count} columns called '{key}'. Rename all but one.")
    return table


@contextlib.contextmanager
def _text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    try:
        with path.open("rb") as start:
            encoding = encoding or json.detect_encoding(start.read(4))
        with path.open(encoding=encoding) as file:
            yield file
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
        raise FileError(f"{path} is not text in {encoding}. {remedy}.") from error


def _delimited(path: Path, expected: set[str], encoding: str | None) -> Table:
    csv.field_size_limit(_LONGEST_CELL)

    def records(delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
        """Numbered as in a spreadsheet."""
        with _text(path, encoding) as file:
            number = 0
            try:
                for number, cells in enumerate(
                    csv.reader(file, delimiter=delimiter, skipinitialspace=True, **dialect), 1
                ):
                    yield number, [cell.strip() for cell in cells]
            except csv.Error as error:
                remedy = "Put a cell that holds a quotation mark in quotes, and double the mark"
                raise FileError(f"{path}, row {number + 1}: {error}. {remedy}.") from error

    def fitness(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        return len(expected.intersection(map(key_of, candidate[2]))), sum(map(bool, candidate[2]))

    delimiters = "\t" * (path.suffix.lower() == ".tsv") + _DELIMITERS
    candidates = [(d, *record) for d in delimiters for record in itertools.islice(records(d), _FIRST_ROWS)]
    delimiter, first, header = max(candidates, key=fitness, default=("", 0, []))
    if not any(header):
        raise FileError(f"{path} is empty. Give a file with a header and a row for each example.")
    keys, dialect = list(map(key_of, header)), dict[str, Any](strict=True)
    if delimiter == "\t" and not _is_quoted(records(delimiter, **dialect)):
        dialect["quoting"] = csv.QUOTE_NONE

    def rows() -> Iterator[Row]:
        for number, cells in itertools.islice(records(delimiter, **dialect), first, None):
            row = Row(f"{path}, row {number}", dict(zip(keys, cells)))
            if any(cells[len(keys) :]):
                raise row.fault(f"it has more cells than the header. Put a cell that holds {delimiter!r} in quotes")
            if any(cells) and cells != header:  # Joined files repeat their header.
                yield row

    return Table(path, [name for name in header if name], rows, delimiter)


def _is_quoted(records: Iterator[tuple[int, list[str]]]) -> bool:
    """Many TSV files quote nothing. Read as if they did, a quotation mark would swallow the rows that follow."""
    try:
        return not any("\t" in cell and "\n" in cell for _, cells in records for cell in cells)
    except FileError:
        return False


def _json_lines(path: Path, encoding: str | None) -> Table:
    def records() -> Iterator[tuple[str, dict[str, Any]]]:
        with _text(path, encoding) as file:
            lines = _items_in(file) if file.read(_FIRST_ROWS).lstrip().startswith("[") else file
            file.seek(0)
            for number, line in enumerate(lines, 1):
                place, remedy = f"{path}, row {number}", "Write each example as one JSON object, on a line of its own"
                try:
                    record = json.loads(line) if line.strip() else {}
                except (ValueError, RecursionError) as error:
                    raise FileError(f"{place}: it is not JSON. {remedy}.") from error
                if not isinstance(record, dict):
                    raise FileError(f"{place}: it is no object. {remedy}.")
                yield from [(place, record)] if record else []

    def rows() -> Iterator[Row]:
        return (Row(place, {key_of(name): cell for name, cell in record.items()}) for place, record in records())

    names = {key_of(name): name for _, record in itertools.islice(records(), _FIRST_ROWS) for name in record}
    if not names:
        raise FileError(f"{path} is empty. Give a file with an object for each example.")
    return Table(path, list(names.values()), rows)


def _items_in(file: TextIO) -> Iterator[str]:
    """Of a file that is one JSON array. If it is not, its first line gets the blame."""
    try:
        items = json.load(file)
    except (ValueError, RecursionError):
        items = [None]
    yield from map(json.dumps, items)


def _parquet(path: Path) -> Table:
    with importing("tables", "reading Parquet"):
        import pyarrow
        import pyarrow.parquet

    @contextlib.contextmanager
    def opened() -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                yield file
        except (OSError, pyarrow.ArrowException) as error:
            raise FileError(f"cannot read {path}: {str(error).rstrip('.')}. Check the path and the file.") from error

    with opened() as file:
        schema = file.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})

    def rows() -> Iterator[Row]:
        with opened() as file:
            records = (record for batch in file.iter_batches(_ROWS_AT_ONCE) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                cells = {key_of(name): _named(cell, features.get(name)) for name, cell in record.items()}
                yield Row(f"{path}, row {number}", cells)

    return Table(path, [name for name in schema.names if not name.startswith("__index_level_")], rows)


def _named(cell: Any, feature: Any) -> Any:
    """Hugging Face's data sets store a class as a number, or as -1 for none, and keep the names apart."""
    if isinstance(cell, list) and isinstance(feature, dict):
        return [_named(item, feature.get("feature")) for item in cell]
    if isinstance(cell, int) and isinstance(feature, dict) and "names" in feature:
        return feature["names"][cell] if 0 <= cell < len(feature["names"]) else None
    return cell
