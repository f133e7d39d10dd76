"""Results as JSON that any reader takes."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def as_json(document: Any) -> bytes:
    return json.dumps(for_json(document), indent=2).encode() + b"\n"


def for_json(item: Any) -> Any:
    """JSON has no NaN. A file or a function goes by its name alone."""
    if isinstance(item, Mapping):
        return {key: for_json(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(for_json, item))
    if isinstance(item, float):
        return item if math.isfinite(item) else None
    if item is None or isinstance(item, str | int):
        return item
    return Path(item).name if isinstance(item, os.PathLike) else getattr(item, "__name__", type(item).__name__)
