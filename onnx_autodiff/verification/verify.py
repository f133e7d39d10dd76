"""`verify`, from its arguments to its report."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.errors import AutodiffError, AutodiffWarning, UsageError
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.load import ModelLike, PathLike, source_files, working_copy
from onnx_autodiff.graph.save import check_destination
from onnx_autodiff.transforms.grad import grad
from onnx_autodiff.verification.anchors import Anchors
from onnx_autodiff.verification.contract import Contract, contract_of, read_contract
from onnx_autodiff.verification.data import DataLike, read_data
from onnx_autodiff.verification.draws import pin_draws
from onnx_autodiff.verification.examination import Examination, Progress
from onnx_autodiff.verification.files import check_state, check_validity, stage
from onnx_autodiff.verification.junit import write_junit
from onnx_autodiff.verification.locate import locate
from onnx_autodiff.verification.popart import PopartFile, check_device, is_for_popart, popart_checks
from onnx_autodiff.verification.reference.foreign import expand_foreign
from onnx_autodiff.verification.report import Check, Report, Status
from onnx_autodiff.verification.runtime import CPU, ModelFile, RunError, Runtime
from onnx_autodiff.verification.tolerance import check_overrides

_SHAPING_OPTIONS = ("of", "stop_gradient", "straight_through", "stitch", "target", "dim", "input_shape")


def verify(
    model: ModelLike,
    derived: ModelLike | None = None,
    *,
    data: DataLike | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    provider: str = CPU,
    device: str | None = None,
    strict: bool = False,
    custom_ops: Sequence[PathLike] = (),
    junit: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **grad_options: Any,
) -> Report:
    """Check each gradient of `derived`, run on onnxruntime, against float64 differences of `model`.

    Without `derived`, `grad(model, **grad_options)` is checked. Inputs that `data` leaves out are made up.
    A wrong gradient raises nothing until `Report.raise_for_failure` is called.
    """
    check_overrides(rtol, atol)
    if seed < 0:
        raise UsageError(f"--seed must be zero or more, not {seed}.")
    target = grad_options.get("target") if derived is None else grad_options.pop("target", None)
    if derived is not None and grad_options:
        option = next(iter(grad_options)).replace("_", "-")
        raise UsageError(f"--{option} has no effect on a model that is already derived. Leave out one or the other.")
    runtime = Runtime(provider, tuple(map(Path, custom_ops)))
    tell: Progress = progress or (lambda message: None)

    tell("reading the source" if derived is not None else "differentiating")
    source = working_copy(model)
    candidate = grad(source, **grad_options) if derived is None else working_copy(derived)
    for_popart = target == "popart" or is_for_popart(candidate)
    check_device(device, for_popart)
    if junit is not None:
        check_destination(Path(junit), source_files(source) | source_files(candidate))
    contract = read_contract(source, candidate)
    expand_foreign(contract.source)
    pin_draws(contract.source, seed)
    given = read_data(state.carried_by(source), contract.source.graph)
    given |= {} if data is None else read_data(data, contract.source.graph)

    with tempfile.TemporaryDirectory(prefix="onnx-autodiff-") as scratch:

        def on_disk(staged: ir.Model, name: str, original: ModelLike | None = None) -> ModelFile:
            file = PopartFile if for_popart and staged is not source else ModelFile
            return file(stage(staged, Path(scratch) / name, seed, original), runtime)

        tell("checking the file")
        files = on_disk(source, "source.onnx", model), on_disk(candidate, "derived.onnx", derived)
        checks = [check_validity(files[0].path, files[1].path), *check_state(contract, candidate)]
        anchors = Anchors(contract.source, candidate, lambda revealing: on_disk(revealing, "revealing.onnx"))
        examination = Examination(contract, *files, anchors, (rtol, atol), np.random.default_rng(seed), tell)
        examination.run(given)
        if for_popart:
            checks += popart_checks(candidate, files[1], device, examination.tolerance.rtol)

        def derive(wrt: list[str]) -> tuple[Contract, ModelFile]:
            options = grad_options if derived is None else _recorded_options(candidate)
            inner = _quiet_grad(source, options | {"wrt": wrt, "freeze": [], "weights": "embedded"})
            return contract_of(contract.source, manifest.read(inner)[-1]), on_disk(inner, "inner.onnx")

        suspects: list[str] = []
        if examination.failure is not None and manifest.read(candidate) != manifest.read(source):
            tell("finding where the error first appears")
            with contextlib.suppress(AutodiffError, RunError):  # The failure stands, with or without its place.
                suspects = locate(examination, examination.failure, derive)

    report = _report(examination, checks, suspects, strict)
    if junit is not None:
        write_junit(report, Path(junit))
    return report


def _recorded_options(derived: ir.Model) -> dict[str, Any]:
    """Those that shape the backward pass. A file's metadata must never name `rules`, which are code to run."""
    options = manifest.read(derived)[-1].options
    return {name: options[name] for name in _SHAPING_OPTIONS if name in options}


def _quiet_grad(source: ir.Model, options: dict[str, Any]) -> ir.Model:
    with warnings.catch_warnings(action="ignore", category=AutodiffWarning):
        return grad(source, **options | {"allow_zero": True})


def _report(examination: Examination, checks: list[Check], suspects: list[str], strict: bool) -> Report:
    checks = [*checks, *examination.checks.values()]
    skipped = examination.branches_not_taken()
    if strict and skipped:
        reason = f"no input entered {skipped[0]}. Give inputs that do with --data"
        checks.append(Check("every branch taken", Status.INCONCLUSIVE, reason))
    return Report(
        checks=tuple(checks),
        gradients=tuple(examination.gradients()),
        rtol=examination.tolerance.rtol,
        evaluators=examination.evaluators(),
        input_shapes=tuple(examination.input_shapes),
        branches_not_taken=tuple(skipped),
        suspects=tuple(suspects),
    )
