"""How a run fails, on any runtime."""

from __future__ import annotations

import re


class RunError(Exception):
    """A model cannot be loaded, or cannot be run on these inputs."""


class Overrun(RunError):
    """A run took more memory or time than it was given."""

    def __init__(self, in_time: bool) -> None:
        super().__init__(in_time)
        self.in_time = in_time


def plain_message(error: Exception) -> str:
    """onnxruntime's message without its status code, scratch path and C++ source locations."""
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(?:cc|h):\d+ (?:.*?\) (?:const )?)?"
    return " ".join(re.sub(noise, "", str(error)).split())[:400].rstrip(".")
