"""A folder with a subfolder of images for each class, as a table."""

from __future__ import annotations

import mimetypes
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.errors import AutodiffWarning, FileError, list_names

_CLUTTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_PARTS = ("train", "training", "val", "valid", "validation", "test", "testing")
_NEWER_FORMATS = (".webp", ".avif", ".heic", ".heif", ".jfif")  # Not in every machine's table of types


def image_folder(folder: Path) -> Table:
    files = sorted(_visible_files(folder), key=lambda file: unicodedata.normalize("NFC", file.as_posix()))
    images = [file for file in files if _is_image(file)]
    layout = f"Put each image in a folder that is named for its class, as in {folder / 'cat' / '1.jpg'}"
    if not images:
        raise FileError(f"{folder} holds no images. {layout}, or give a file of rows.")
    if loose := [file for file in images if len(file.parts) == 1]:
        raise FileError(f"{folder / loose[0]} has no class. {layout}.")
    if all(len(file.parts) > 2 and file.parts[0].lower() in _PARTS for file in images):
        parts = list_names(sorted({file.parts[0] for file in images}))
        raise FileError(f"{folder} holds the parts {parts}, not classes. Give each as --data or --validation.")
    if others := [str(folder / file) for file in files if len(file.parts) > 1 and not _is_image(file)]:
        warnings.warn(f"files that are no images are left out: {list_names(others)}.", AutodiffWarning, stacklevel=2)

    def rows() -> Iterator[Row]:
        return (Row(str(folder / file), {"image": str(file), "label": file.parts[0]}) for file in images)

    return Table(folder, ["image", "label"], rows)


def _visible_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise FileError(f"cannot read {error.filename}: {error.strerror}. Check the folder.") from error

    def is_visible(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _CLUTTER

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        above = Path(parent).resolve()  # A link to a folder that holds it would never end.
        folders[:] = [
            name for name in filter(is_visible, folders) if not above.is_relative_to((above / name).resolve())
        ]
        yield from (Path(parent, name).relative_to(folder) for name in filter(is_visible, names))


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in _NEWER_FORMATS or (mimetypes.guess_type(f"x{file.suffix}")[0] or "").startswith(
        "image/"
    )
