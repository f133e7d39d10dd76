"""Compiling C for this machine, with the compiler that the package ziglang holds."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnx_autodiff.errors import Unsupported

# Without contraction, each operation rounds as its own node would.
_FLAGS = ("-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC", "-nostdlib", "-s")
_MOST_SECONDS = 60


def compiler() -> Path:
    if (package := importlib.util.find_spec("ziglang")) is None or package.origin is None:
        raise Unsupported("the extra `fast` is not installed")
    return Path(package.origin).with_name("zig")


@contextlib.contextmanager
def compiled(source: str) -> Iterator[Path]:
    """A library, whose file lasts only inside. `source` may include the C files beside this one.

    Raises:
        Unsupported: There is no compiler, or this system does not take its result.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory("", "onnx-autodiff-", ignore_cleanup_errors=True))
            Path(folder, "kernels.c").write_text(source, encoding="ascii")
            subprocess.run(
                [compiler(), "cc", *_FLAGS, "-I", Path(__file__).parent, "kernels.c", "-o", "kernels.so"],
                cwd=folder,
                env=os.environ | dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder),
                capture_output=True,
                timeout=_MOST_SECONDS,
                check=True,
            )
            ctypes.CDLL(str(library := Path(folder, "kernels.so")))  # A system may forbid running code from there.
        except (OSError, subprocess.SubprocessError) as error:
            raise Unsupported(f"compiling failed: {error}") from error
        yield library
