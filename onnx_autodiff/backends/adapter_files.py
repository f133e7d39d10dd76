"""onnxruntime's own file for an adapter."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from onnx_autodiff.backends.session import view


def adapter_file(feeds: Mapping[str, NDArray[Any]]) -> bytes:
    file, buffers = ort.AdapterFormat(), {name: view(array) for name, array in feeds.items()}
    file.set_parameters(buffers)
    with tempfile.TemporaryDirectory(prefix="onnx-autodiff-") as scratch:
        file.export_adapter(str(path := Path(scratch, "adapter")))
        return path.read_bytes()
