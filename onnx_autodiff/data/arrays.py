"""Reading named arrays from a user's files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Container
from pathlib import Path

import numpy as np

from onnx_autodiff.errors import FileError
from onnx_autodiff.graph.tensors import Array


def read_arrays(path: Path, wanted: Container[str]) -> dict[str, Array]:
    """Only the `wanted` arrays are opened. A folder's files are mapped, so they may be larger than memory."""
    unread = np.zeros(0)
    try:
        if not path.is_dir():
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {name: archive[name] if name in wanted else unread for name in archive}
        files = {file.relative_to(path).with_suffix("").as_posix(): file for file in sorted(path.rglob("*.npy"))}
        shown = {name: file for name, file in files.items() if name in wanted or not file.name.startswith(".")}
        return {
            name: np.lib.format.open_memmap(file, "r") if name in wanted else unread for name, file in shown.items()
        }
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, MemoryError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Save plain arrays with numpy.savez, or with numpy.save in a folder"
        raise FileError(f"cannot read {path}: {str(error).rstrip('.')}. {remedy}.") from error
