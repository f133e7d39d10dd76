"""Compiling C for this machine, with the compiler that the package ziglang holds."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

from onnx_autodiff.errors import Unsupported

# Without contraction, each operation rounds as its own node would.
_FLAGS = ("-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC", "-nostdlib", "-s")
_MOST_SECONDS = 60


def compiled(source: str) -> ctypes.CDLL:
    """Raises `Unsupported` if there is no compiler, or if this system does not take its result."""
    if (package := importlib.util.find_spec("ziglang")) is None or package.origin is None:
        raise Unsupported("the extra `fast` is not installed")
    try:
        with tempfile.TemporaryDirectory(prefix="onnx-autodiff-", ignore_cleanup_errors=True) as folder:
            Path(folder, "kernel.c").write_text(source, encoding="ascii")
            subprocess.run(
                [Path(package.origin).with_name("zig"), "cc", *_FLAGS, "kernel.c", "-o", "kernel.so"],
                cwd=folder,
                env=os.environ | dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder),
                capture_output=True,
                timeout=_MOST_SECONDS,
                check=True,
            )
            return ctypes.CDLL(str(Path(folder, "kernel.so")))
    except (OSError, subprocess.SubprocessError) as error:
        raise Unsupported(f"compiling failed: {error}") from error
