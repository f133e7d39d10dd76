"""The one way in which files are written: all of them or none, and never over anything that would be missed."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onnx_autodiff import interrupts
from onnx_autodiff.errors import FileError, UsageError


@contextlib.contextmanager
def writing(path: Path, read: Iterable[Path] = (), option: str = "-o") -> Iterator[Path]:
    """Gives a place to draft `path`. That file, and any others drafted beside it, then take their places together.

    Args:
        read: The files that the command reads.
        option: The one that named `path`.
    """
    read = list(read)
    check_destination(path, read)
    prefix = f".onnx-autodiff-{zlib.crc32(os.fsencode(path.name)):08x}-"
    try:
        for abandoned in path.parent.glob(f"{prefix}*"):  # By a run that was killed
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=prefix) as scratch:
            drafts, replaced = Path(scratch, "new"), Path(scratch, "old")
            drafts.mkdir()
            yield drafts / path.name
            companions = [path.with_name(draft.name) for draft in sorted(drafts.iterdir()) if draft.name != path.name]
            for file in companions:
                check_destination(file, read)
            # The main file leaves first and comes last, so even a kill never leaves it beside another's companions.
            leaving = [file for file in (path, *companions) if companions and file.exists()]
            replaced.mkdir()
            moves = [(file, replaced / file.name) for file in leaving]
            _move_all([*moves, *((drafts / file.name, file) for file in (*companions, path))])
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}. Choose another place with {option}.") from error


@contextlib.contextmanager
def made(folder: Path) -> Iterator[None]:
    """A command that fails before it has written anything leaves no folder."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make {folder}: {error.strerror}. Choose another place with -o.") from error
    try:
        yield
    finally:
        for path in new:
            with contextlib.suppress(OSError):
                path.rmdir()


def check_destination(path: Path, read: Iterable[Path] = ()) -> None:
    remedy = "Choose another output path"
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give the name of the file to write.")
        if not path.parent.is_dir():
            raise UsageError(f"the folder {path.parent} does not exist. Create it, or choose another output path.")
        if any(_is_same(path, file) for file in read):
            raise UsageError(
                f"writing {path} would overwrite the source or other input. "
                f"What is read is never overwritten: choose another output path."
            )
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise UsageError(f"{path} is a link, a pipe or a device, and only ordinary files are replaced. {remedy}.")
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}. {remedy}.") from error


def files_at(*given: object) -> list[Path]:
    """The files that these arguments name. A folder stands for the arrays in it."""
    paths = [Path(path) for path in given if isinstance(path, str | os.PathLike)]
    return [
        file for path in paths for file in ([*path.rglob("*.npy"), *path.glob("*.pb")] if path.is_dir() else [path])
    ]


def _is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else os.path.realpath(a) == os.path.realpath(b)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    with interrupts.held_back(), contextlib.ExitStack() as undo:
        for origin, destination in moves:
            origin.replace(destination)
            undo.callback(destination.replace, origin)
        undo.pop_all()
