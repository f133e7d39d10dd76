"""Putting models on disk for onnxruntime, and checking them there."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.errors import FileError
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.save import save
from onnx_autodiff.graph.tensors import read, stored_tensor
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.targets.target import Target
from onnx_autodiff.verification.bounded import ModelFile
from onnx_autodiff.verification.contract import Contract
from onnx_autodiff.verification.draws import is_random, pin_draws
from onnx_autodiff.verification.report import Check, Status
from onnx_autodiff.verification.target import DerivedFile

VALID = "valid ONNX"
STATE = "starting state"


@dataclass(frozen=True)
class Bench:
    """Where and how one verification runs its models."""

    scratch: Path
    runtime: Runtime
    seed: int
    target: Target
    backend: str | None
    tell: Callable[[str], None]

    def source_file(self, model: ir.Model, name: str, original: ModelLike | None = None) -> ModelFile:
        return ModelFile(_stage(model, self.scratch / name, self.seed, original), self.runtime)

    def derived_file(self, model: ir.Model, name: str, original: ModelLike | None = None) -> DerivedFile:
        backend = None if is_random(model) else self.backend  # The reference draws as onnxruntime does.
        return DerivedFile(_stage(model, self.scratch / name, self.seed, original), self.runtime, self.target, backend)


def _stage(model: ir.Model, path: Path, seed: int, original: ModelLike | None = None) -> Path:
    """A file that holds `model`, with its draws pinned. That is the user's own file, wherever it can be."""
    if is_random(model):
        model = copy_model(model)
        make_names_unique(model)
        pin_draws(model, seed)
    elif isinstance(original, str | os.PathLike) and _is_plain_file(Path(original)):
        return Path(original)
    try:
        save(model, path)
    except FileError as error:
        reason = getattr(error.__cause__, "strerror", error)
        raise FileError(f"cannot write a scratch copy to {path}: {reason}. Set TMPDIR to a larger place.") from error
    return path


def check_validity(source: Path, derived: Path) -> Check:
    """Some published models fail the checker and yet run, and what is derived from them cannot do better."""
    for thorough in (True, False):
        if (complaint := _complaint(derived, thorough)) is None:
            return Check(VALID, Status.PASS)
        if _complaint(source, thorough) is None:
            return Check(VALID, Status.FAIL, f"ONNX's checker accepts the source, but not this model: {complaint}")
    return Check(VALID, Status.PASS, "ONNX's checker refuses the source too")


def check_state(contract: Contract, derived: ir.Model) -> list[Check]:
    carried = state.carried_by(derived)
    stored = ((port, stored_tensor(value)) for value, port in contract.weights.items() if port in carried)
    wanted = {port: read(tensor) for port, tensor in stored if tensor is not None}
    wanted |= {name: array for name, array in state.carried_by(contract.source).items() if name in carried}
    for name, array in wanted.items():
        if not np.array_equal(carried[name], array, equal_nan=True):
            return [Check(STATE, Status.FAIL, f"'{name}' does not start as the source's weight")]
    for name, start in _optimizer_start(derived).items() if carried else ():
        if name in carried and not (carried[name] == np.asarray(start, carried[name].dtype)).all():
            return [Check(STATE, Status.FAIL, f"'{name}' does not start at {start:g}")]
    return [Check(STATE, Status.PASS)] if wanted else []


def _optimizer_start(derived: ir.Model) -> dict[str, float]:
    """By input. The seed may be any."""
    transform = manifest.last(derived)
    if transform is None or transform.step is None:
        return {}
    starts = {"loss_scale": 2.0**16, "sum": transform.step.hyperparameters.get("initial_accumulator_value", 0)}
    slots = transform.ports(Role.OPTIMIZER).items()
    return {name: starts.get(slot.rpartition(".")[2], 0) for slot, name in slots if slot != "optimizer.seed"}


def _is_plain_file(path: Path) -> bool:
    """onnxruntime reads no text format, and the checker follows no link to external data."""
    return path.suffix == ".onnx" and path.is_file() and not path.is_symlink()


def _complaint(path: Path, thorough: bool) -> str | None:
    try:
        onnx.checker.check_model(path, full_check=thorough)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return " ".join(str(error).split())[:400]
    return None
