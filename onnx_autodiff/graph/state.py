"""The starting values of the weights that became inputs, and the safetensors file that holds them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors
import safetensors.numpy

from onnx_autodiff.errors import FileError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.tensors import Array, read

FORMAT = 1

_STATE = "onnx_autodiff.state"


def file_beside(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.stem}.state.safetensors")


def carried_by(model: ir.Model) -> dict[str, Array]:
    """The state that `model` carries, by input name. It is read only now."""
    readers: tuple[Callable[[], dict[str, Array]], ...] = model.meta.get(_STATE, ())
    return {name: array for reader in readers for name, array in reader().items()}


def attach(model: ir.Model, tensors: Mapping[str, ir.TensorProtocol]) -> None:
    _add_reader(model, lambda: {name: read(tensor) for name, tensor in tensors.items()})


def attach_file(model: ir.Model, path: Path) -> None:
    if manifest.KEY in model.metadata_props and path.is_file() and manifest.state_inputs(model):
        _add_reader(model, lambda: read_file(path))


def read_file(path: Path) -> dict[str, Array]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get(manifest.KEY, "{}"))
            if header.get("format", FORMAT) > FORMAT:
                raise FileError(f"{path} is in state format {header['format']}. Upgrade onnx-autodiff to read it.")
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot read the state file {path}: {error}. Run `grad` again to write it anew.") from error


def write_file(arrays: Mapping[str, Array], path: Path) -> None:
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    # One key only: safetensors writes several in no fixed order, and the bytes must repeat.
    metadata = {manifest.KEY: json.dumps({"format": FORMAT})}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error)) from error


def _add_reader(model: ir.Model, reader: Callable[[], dict[str, Array]]) -> None:
    model.meta[_STATE] = (*model.meta.get(_STATE, ()), reader)
