"""The values of the weights, statistics and optimizer state that are inputs, and the file that holds them."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors
import safetensors.numpy

from onnx_autodiff.errors import FileError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.tensors import Array, read
from onnx_autodiff.options.optimizers import SLOTS

FORMAT = 2  # It adds `zeros` and `latest`. A file without them is written as format 1, which every release reads.

DOWN, UP, ALPHA = ".lora_A", ".lora_B", "optimizer.lora_alpha"  # The names of LoRA's state
UNTIED = "optimizer.untied."  # Before a copy's name: a mark that tells `export` of it, where the state would not
HEAD = "optimizer.head."  # Before the place of a new head: a mark from which `export` makes it again
HEAD_WEIGHTS = ("new_head.weight", "new_head.bias")

_LATEST = "optimizer.latest."  # Before a weight's name in a file
_FEW_ELEMENTS = 1 << 16
_STATE = "onnx_autodiff.state"
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, MemoryError, safetensors.SafetensorError)
_Reader = Callable[[], Mapping[str, Array]]


@dataclass(frozen=True)
class StateFile:
    """The tensors of a state, and what its file says of them.

    Attributes:
        source: The fingerprint of the model that was trained.
        progress: Where `fit` has got to.
        zeros: The arrays of zeros for which only the type and the shape are to be written.
        latest: If `arrays` holds the weights of an earlier and better epoch, those from which training goes on.
    """

    arrays: Mapping[str, Array]
    source: str | None = None
    progress: Mapping[str, Any] | None = None
    zeros: Collection[str] = ()
    latest: Mapping[str, Array] = field(default_factory=dict)


def file_beside(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.stem}.state.safetensors")


def carried_by(model: ir.Model) -> dict[str, Array]:
    """The state that `model` carries, by input name. It is read only now."""
    readers: tuple[_Reader, ...] = model.meta.get(_STATE, ())
    arrays = {name: array for reader in readers for name, array in reader().items()}
    return arrays and fresh_optimizer_state(model) | arrays


def starting_file(model: ir.Model) -> StateFile:
    step, arrays = manifest.step_of(model), carried_by(model)
    is_compact = any(transform.options.get("compact_state") for transform in manifest.read(model))
    zeros = [name for name in arrays if is_compact and is_slot(name, arrays) and not arrays[name].any()]
    return StateFile(arrays, step.source if step else None, zeros=zeros)


def is_slot(name: str, state: Container[str]) -> bool:
    weight, _, slot = name.rpartition(".")
    return weight in state and slot in SLOTS


def fresh_optimizer_state(model: ir.Model) -> dict[str, Array]:
    arrays, inputs = {}, {value.name: value for value in model.graph.inputs}
    for transform in manifest.read(model):
        for name in transform.ports(manifest.Role.OPTIMIZER).values():
            value, fill = inputs.get(name), transform.step.fills.get(name) if transform.step else None
            if value is not None and value.shape is not None and value.dtype is not None and value.shape.is_static():
                shape, dtype = value.shape.numpy(), value.dtype.numpy()
                arrays[name] = np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype)
    return arrays


def attach(model: ir.Model, tensors: Mapping[ir.Value, ir.TensorProtocol]) -> None:
    """Make these tensors the starting values of these inputs."""
    for value in tensors:
        value.meta[_STATE] = True
    typed = [(value.name or "", tensor, (value.dtype or tensor.dtype).numpy()) for value, tensor in tensors.items()]
    if typed:
        _add_reader(model, lambda: {name: read(tensor).astype(dtype, copy=False) for name, tensor, dtype in typed})


def attach_file(model: ir.Model, path: Path) -> bool:
    """Returns whether `model` has its state there."""
    has_state = manifest.KEY in model.metadata_props and path.is_file() and bool(manifest.state_inputs(model))
    if has_state:
        _add_reader(model, lambda: read_file(path).arrays)
    return has_state


def inherit(model: ir.Model, other: ir.Model | None) -> None:
    """Make `model` carry all the state of `other`, in place of its own."""
    model.meta[_STATE] = () if other is None else (lambda: carried_by(other),)


def read_file(path: Path) -> StateFile:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = dict(json.loads((file.metadata() or {}).get(manifest.KEY, "{}")))
            if header.get("format", FORMAT) > FORMAT:
                raise FileError(f"{path} is in state format {header['format']}. Upgrade onnx-autodiff to read it.")
            arrays = {name: np.zeros(z["shape"], z["type"]) for name, z in dict(header.get("zeros", {})).items()}
            arrays |= {name: _tensor(file, name, path) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except _UNREADABLE as error:
        remedy = "Give a safetensors file that `grad` or `fit` wrote"
        raise FileError(f"cannot read the state file {path}: {error}. {remedy}.") from error
    latest = {name.removeprefix(_LATEST): arrays.pop(name) for name in list(arrays) if name.startswith(_LATEST)}
    return StateFile(arrays, header.get("source"), header.get("progress"), latest=latest)


def _tensor(file: Any, name: str, path: Path) -> Array:
    """The pages of an open file stay in memory beside their copies, so it is opened anew for a large tensor."""
    is_large = math.prod(file.get_slice(name).get_shape()) > _FEW_ELEMENTS
    with safetensors.safe_open(path, "numpy") if is_large else contextlib.nullcontext(file) as own:
        return np.asarray(own.get_tensor(name))


def write_file(file: StateFile, path: Path) -> None:
    zeros = {name: {"type": file.arrays[name].dtype.name, "shape": file.arrays[name].shape} for name in file.zeros}
    arrays = {**file.arrays, **{_LATEST + name: array for name, array in file.latest.items()}}
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items() if name not in zeros}
    header = {"format": FORMAT if zeros or file.latest else 1, "source": file.source, "progress": file.progress}
    header |= {"zeros": dict(sorted(zeros.items()))} if zeros else {}
    path.touch()
    ordinary = path.stat().st_mode
    try:
        # One key only: safetensors writes several in no fixed order, and the bytes must repeat.
        safetensors.numpy.save_file(contiguous, path, {manifest.KEY: json.dumps(header)})
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error)) from error
    path.chmod(ordinary)  # safetensors makes its files private.


def is_state_file(path: Path) -> bool:
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "numpy"):
        return True
    return False


def progress_in(path: Path) -> Mapping[str, Any]:
    """Empty unless `fit` wrote the file."""
    with contextlib.suppress(*_UNREADABLE), safetensors.safe_open(path, "numpy") as file:
        return dict(json.loads((file.metadata() or {})[manifest.KEY])["progress"])
    return {}


def is_starting_file(path: Path) -> bool:
    """Whether it is as `save` wrote it, so that nothing is lost with it."""
    with contextlib.suppress(*_UNREADABLE), safetensors.safe_open(path, "numpy") as file:
        header, names = json.loads((file.metadata() or {})[manifest.KEY]), file.keys()
        return not header["progress"] and not ("optimizer.step" in names and file.get_tensor("optimizer.step"))
    return False


def _add_reader(model: ir.Model, reader: _Reader) -> None:
    model.meta[_STATE] = (*model.meta.get(_STATE, ()), reader)


def is_data(value: ir.Value, model: ir.Model) -> bool:
    """Whether it is an input that the caller makes up, and no stored tensor that became one."""
    return (
        value.graph is model.graph and value.is_graph_input() and not (value.is_initializer() or _STATE in value.meta)
    )
