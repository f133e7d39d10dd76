"""The state that training starts from, and the files that it leaves."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_autodiff.errors import FileError, UsageError, list_names
from onnx_autodiff.graph import state as state_files
from onnx_autodiff.graph.load import source_files
from onnx_autodiff.graph.outputs import check_destination, writing
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.state import StateFile
from onnx_autodiff.options.running import StateLike
from onnx_autodiff.runtime.step_model import Signature, StepLike, path_of


def starting_state(step: StepLike, models: list[ir.Model], state: StateLike | None, seed: int | None) -> StateFile:
    """`state`, or the step model's own, in new arrays. One of only weights and statistics gets a fresh optimizer."""
    signature, path = Signature.of(models), path_of(step)
    state = state_files.file_beside(path) if state is None and path is not None else state
    if isinstance(state, str | os.PathLike):
        file, subject = state_files.read_file(Path(state)), str(state)
    else:
        given = state_files.carried_by(models[0]) if state is None else state
        file, subject = StateFile({name: np.array(array) for name, array in given.items()}), "the state"
    if state is None and not file.arrays:
        raise UsageError("this step model carries no state. Pass state=ad.initial_state(step, source=model).")
    remedy = "Give a state of this step model"
    if file.source not in (None, signature.step.source):
        raise UsageError(f"{subject} was trained from a model with other weights. {remedy}.")
    arrays = dict(file.arrays)
    if arrays.keys() == signature.trained:
        arrays |= state_files.fresh_optimizer_state(models[-1])
    if lacking := [name for name in signature.following if name not in arrays]:
        raise UsageError(f"{subject} lacks {list_names(lacking)}. {remedy}.")
    if unknown := [name for name in arrays if name not in signature.following]:
        raise UsageError(f"{subject} holds {list_names(unknown)}, which the step model does not take. {remedy}.")
    for value in models[-1].graph.inputs:
        if (name := name_of(value)) in arrays and value.dtype is not None and value.shape is not None:
            arrays[name] = np.asarray(arrays[name], value.dtype.numpy())
            if (shape := list(arrays[name].shape)) != list(value.shape):
                raise UsageError(f"'{name}' has shape {shape} in {subject}, not {list(value.shape)}. {remedy}.")
    if seed is not None and signature.seed is not None:
        arrays[signature.seed] = np.array(seed, np.int32)
    return replace(file, arrays=arrays, source=signature.step.source)


def protected_files(step: StepLike, models: list[ir.Model]) -> list[Path]:
    """What a checkpoint must never replace: the step model, and its starting state."""
    path = path_of(step)
    return [
        *(file for model in models for file in source_files(model)),
        *([state_files.file_beside(path)] if path else []),
    ]


def check_output(path: Path, read: Iterable[Path]) -> None:
    check_destination(path, read)
    if path.exists() and path.stat().st_size and not state_files.is_state_file(path):
        raise UsageError(
            f"{path} exists, and is no state file. Training writes a state, such as trained.safetensors, "
            "from which `export` makes a model. Choose another name with -o."
        )
    if not os.access(path.parent, os.W_OK):
        raise FileError(f"cannot write in {path.parent}. Choose another place with -o.")


def write_checkpoint(file: StateFile, path: Path) -> None:
    """`path` holds the old state or the new, even if the machine stops."""
    with writing(path) as draft:
        state_files.write_file(file, draft)
        with draft.open("r+b") as written:
            os.fsync(written)
