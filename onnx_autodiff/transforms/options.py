"""The options of `grad`, checked and in one form."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from onnx_autodiff.errors import UsageError
from onnx_autodiff.strategy import Strategy

if TYPE_CHECKING:
    from onnx_autodiff.transforms.callees import BackwardGraph

WEIGHT_MODES = ("embedded", "inputs")
TARGETS = ("onnxruntime", "popart")
STRATEGIES = tuple(strategy.value for strategy in Strategy)


@dataclass(frozen=True)
class GradOptions:
    wrt: Sequence[str] = ()
    freeze: Sequence[str] = ()
    of: Sequence[str] = ()
    stop_gradient: Sequence[str] = ()
    expose: Sequence[str] = ()
    dim: Sequence[str] = ()
    input_shape: Sequence[str] = ()
    rules: Sequence[str] = ()
    allow_zero: bool = False
    straight_through: bool = False
    weights: str = "embedded"
    stitch: str = Strategy.SAFE_ADD_FWD_OUTPUTS.value
    target: str = TARGETS[0]
    callees: Mapping[str, BackwardGraph] | None = None

    @classmethod
    def of_keywords(cls, **given: object) -> GradOptions:
        """An option that repeats may be given as one string, a list of them, or None."""
        defaults = {field.name: field.default for field in fields(cls)}
        for name in given.keys() - defaults.keys():
            raise UsageError(f"there is no option '{name}'. The options: {', '.join(defaults)}.")
        repeating = {name: _strings(name, value) for name, value in given.items() if defaults[name] == ()}
        return cls(**{**given, **repeating})  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        _check_choice("weights", self.weights, WEIGHT_MODES)
        _check_choice("target", self.target, TARGETS)
        Strategy.named(self.stitch)


def _strings(option: str, value: object) -> tuple[str, ...]:
    items = () if value is None else (value,) if isinstance(value, str | os.PathLike) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in items):
        raise UsageError(f"{option} takes a list of strings, as on the command line, not {value!r}.")
    return tuple(map(os.fspath, items))


def _check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{option} is one of {', '.join(choices)}, not '{value}'.")
