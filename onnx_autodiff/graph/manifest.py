"""The record, in a derived model's metadata, of what was done to it and what each new input and output means."""

from __future__ import annotations

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import onnx_ir as ir

from onnx_autodiff.errors import FileError

KEY = "onnx_autodiff"
FORMAT = 1


class Role(StrEnum):
    SEED = "seed"
    WEIGHT = "weight"
    GRADIENT = "gradient"
    EXPOSED = "exposed"
    TARGET = "target"
    LOSS = "loss"
    LEARNING_RATE = "learning rate"
    STATISTIC = "statistic"
    OPTIMIZER = "optimizer state"
    OBSERVED = "observed statistic"
    CONSTANT = "constant"
    NEXT = "next state"
    STEP_APPLIED = "step applied"
    TANGENT_SEED = "tangent seed"
    TANGENT = "tangent"
    HVP = "hvp"
    JACOBIAN = "jacobian"
    HESSIAN = "hessian"


STATE_ROLES = (Role.WEIGHT, Role.STATISTIC, Role.OPTIMIZER, Role.CONSTANT)


@dataclass(frozen=True)
class Port:
    """An input or output that a transform added, and what it belongs to: a value of the source, or an input."""

    name: str
    role: Role
    value: str
    by: tuple[str, ...] = ()  # What a Jacobian or a Hessian differentiates `value` by


@dataclass(frozen=True)
class Step:
    """What else there is to know of a step model.

    Attributes:
        source: The fingerprint of the source's weights.
        hyperparameters: The optimizer's, with its defaults filled in. `learning_rate` is only the default.
        fills: The starting value of each tensor of the optimizer's state that does not start at zero.
        gradients: For each weight's input, the inner value that holds its gradient.
        statistics: For each running statistic's input, the inner value that holds its next value.
    """

    source: str
    hyperparameters: dict[str, Any]
    fills: dict[str, float]
    gradients: dict[str, str]
    statistics: dict[str, str]


@dataclass(frozen=True)
class Transform:
    """One applied transform. In its options, selectors are resolved to the names that they matched."""

    name: str
    options: dict[str, Any]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    step: Step | None = None

    def ports(self, role: Role) -> dict[str, str]:
        """The name of each port with this role, by the name of the source's value."""
        return {port.value: port.name for port in (*self.inputs, *self.outputs) if port.role == role}


def read(model: ir.Model) -> list[Transform]:
    """The transforms applied to `model`, oldest first."""
    if KEY not in model.metadata_props:
        return []
    try:
        record = json.loads(model.metadata_props[KEY])
        if record["format"] > FORMAT:
            raise FileError(f"the model's metadata is in format {record['format']}. Upgrade onnx-autodiff to read it.")
        return [_transform(entry) for entry in record["transforms"]]
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"the model's '{KEY}' metadata is damaged ({error!r}). Derive the model again.") from error


def append(model: ir.Model, transform: Transform) -> None:
    _write(model, [*read(model), transform])


def replace_last(model: ir.Model, transform: Transform) -> None:
    _write(model, [*read(model)[:-1], transform])


def state_inputs(model: ir.Model) -> dict[str, str]:
    """The input for each tensor of the state, by the name that the source or the optimizer has for it."""
    return {port.value: port.name for transform in read(model) for port in transform.inputs if port.role in STATE_ROLES}


def step_of(model: ir.Model) -> Step | None:
    return next((transform.step for transform in reversed(read(model)) if transform.step is not None), None)


def _write(model: ir.Model, transforms: list[Transform]) -> None:
    def fields_of(entry: Transform | Step | Port) -> dict[str, Any]:
        return {name: content for name, content in vars(entry).items() if name != "by" or content}

    model.metadata_props[KEY] = json.dumps({"format": FORMAT, "transforms": transforms}, default=fields_of)


def _transform(entry: dict[str, Any]) -> Transform:
    step = Step(**entry["step"]) if entry.get("step") else None
    return Transform(entry["name"], entry["options"], _ports(entry["inputs"]), _ports(entry["outputs"]), step)


def _ports(entries: list[dict[str, Any]]) -> tuple[Port, ...]:
    return tuple(
        Port(entry["name"], Role(entry["role"]), entry["value"], tuple(entry.get("by", ()))) for entry in entries
    )
