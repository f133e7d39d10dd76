"""onnxruntime's own file for an adapter."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from onnx_autodiff.backends.session import view


def write_adapter(feeds: Mapping[str, NDArray[Any]], path: Path) -> None:
    file, buffers = ort.AdapterFormat(), {name: view(array) for name, array in feeds.items()}
    file.set_parameters(buffers)
    file.export_adapter(str(path))
