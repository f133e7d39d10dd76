"""Packages that only some kinds of data need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from onnx_autodiff.errors import UsageError


@contextlib.contextmanager
def importing(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {error.name or 'a package'}, which cannot be imported. "
            f"Install it with `pip install 'onnx-autodiff[{extra}]'`."
        ) from error
