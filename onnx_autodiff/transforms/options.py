"""The options of `grad`, checked and in one form."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from onnx_autodiff.errors import UsageError
from onnx_autodiff.strategy import Strategy
from onnx_autodiff.training.options import TrainingOptions, check_choice, flag

if TYPE_CHECKING:
    from onnx_autodiff.transforms.callees import BackwardGraph

WEIGHT_MODES = ("embedded", "inputs")
TARGETS = ("onnxruntime", "popart")
STRATEGIES = tuple(strategy.value for strategy in Strategy)


@dataclass(frozen=True)
class GradOptions(TrainingOptions):
    wrt: Sequence[str] = ()
    freeze: Sequence[str] = ()
    of: Sequence[str] = ()
    stop_gradient: Sequence[str] = ()
    expose: Sequence[str] = ()
    dim: Sequence[str] = ()
    input_shape: Sequence[str] = ()
    rules: Sequence[str] = ()
    checkpoint: Sequence[str] = ()
    per_sample: bool = False
    allow_zero: bool = False
    straight_through: bool = False
    weights: str | None = None
    stitch: str = Strategy.SAFE_ADD_FWD_OUTPUTS.value
    target: str = TARGETS[0]
    callees: Mapping[str, BackwardGraph] | None = None

    @classmethod
    def of_keywords(cls, **given: object) -> Self:
        """A value may be given as it is typed on the command line. None stands for the default."""
        types = {field.name: str(field.type).removesuffix(" | None") for field in fields(cls)}
        values = {}
        for name, value in given.items():
            if name not in types:
                raise UsageError(f"there is no option '{name}'. The options: {', '.join(types)}.")
            if value is not None:
                convert, expected = _CONVERSIONS.get(types[name], (lambda same: same, ""))
                try:
                    values[name] = convert(value)
                except (TypeError, ValueError) as error:
                    raise UsageError(f"{flag(name)} takes {expected}, not {value!r}.") from error
        return cls(**values)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("weights", self.weights or WEIGHT_MODES[0], WEIGHT_MODES)
        check_choice("target", self.target, TARGETS)
        Strategy.named(self.stitch)
        if self.optimizer and self.weights == "embedded":
            raise UsageError("--optimizer makes the weights inputs. Leave out --weights embedded.")


def _strings(value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(os.fspath(item) for item in items)


def _pair(value: Any) -> tuple[float, float]:
    first, second = map(float, value.split(",") if isinstance(value, str) else value)
    return first, second


_CONVERSIONS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "Sequence[str]": (_strings, "a list of strings, as on the command line"),
    "tuple[float, float]": (_pair, "two numbers, such as 0.9,0.999"),
    "float": (float, "a number"),
    "int": (lambda value: int(str(value)), "a whole number"),
}
