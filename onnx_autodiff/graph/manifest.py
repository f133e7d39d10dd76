"""The record, in a derived model's metadata, of what was done to it and what each new input and output means."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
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


@dataclass(frozen=True)
class Port:
    """An input or output that a transform added, and the source's value that it belongs to."""

    name: str
    role: Role
    value: str


@dataclass(frozen=True)
class Transform:
    """One applied transform. In its options, selectors are resolved to the names that they matched."""

    name: str
    options: dict[str, Any]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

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
        return [
            Transform(entry["name"], entry["options"], _ports(entry["inputs"]), _ports(entry["outputs"]))
            for entry in record["transforms"]
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"the model's '{KEY}' metadata is damaged ({error!r}). Derive the model again.") from error


def append(model: ir.Model, transform: Transform) -> None:
    transforms = [asdict(entry) for entry in (*read(model), transform)]
    model.metadata_props[KEY] = json.dumps({"format": FORMAT, "transforms": transforms})


def state_inputs(model: ir.Model) -> dict[str, str]:
    """The input that stands for each of the source's weights, by the weight's name."""
    return {value: name for transform in read(model) for value, name in transform.ports(Role.WEIGHT).items()}


def _ports(entries: list[dict[str, str]]) -> tuple[Port, ...]:
    return tuple(Port(entry["name"], Role(entry["role"]), entry["value"]) for entry in entries)
