"""Unique names, and names that exporters agree on."""

from __future__ import annotations

import re
from collections.abc import Iterable

TOKEN_MASK = re.compile(r"(.*)(attention|input)_mask(:\d+)?")  # Ones for tokens, and zeros for padding
OTHER_MASK = re.compile(r"(.*[_.])?(pad(ding)?|src|tgt|token|seq(uence)?)_?masks?|masks?", re.IGNORECASE)
CACHE_SWITCH = "use_cache_branch"  # The input of Optimum's merged decoder that says whether the caches hold anything
SCOPES = "pkg.torch.onnx.name_scopes"  # In a node's metadata: PyTorch's modules that it came from


class Namespace:
    """Hands out each name once: `x`, then `x_2`, `x_3`."""

    def __init__(self, taken: Iterable[str] = (), separator: str = "_") -> None:
        self._counts = dict.fromkeys(taken, 1)
        self._separator = separator

    def release(self, name: str) -> None:
        del self._counts[name]

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}{self._separator}{self._counts[wanted]}"
        self._counts[name] = 1
        return name
