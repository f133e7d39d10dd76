"""How a run fails, on any runtime."""

from __future__ import annotations

import re

# Status codes, scratch paths and places in the C++ sources of onnxruntime and OpenVINO
_NOISE = (
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"Load model from .*? failed:",
    r"\S+\.(?:cc|h):\d+ (?:.*?\) (?:const )?)?",
    r"\[with .*?\] ",
    r"(?:Exception from|Check '.*?' failed at) \S+:\d+:",
)


class RunError(Exception):
    """A model cannot be loaded, or cannot be run on these inputs."""


class Overrun(RunError):
    """A run took more memory or time than it was given."""

    def __init__(self, in_time: bool) -> None:
        super().__init__(in_time)
        self.in_time = in_time


def plain_message(error: Exception) -> str:
    return " ".join(re.sub("|".join(_NOISE), "", str(error)).split())[:400].rstrip(".")
