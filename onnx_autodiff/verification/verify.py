"""`verify`, from its arguments to its report."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.devices import start
from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.backends.worker import worker_of
from onnx_autodiff.derivatives.halves import HALF, files_for_halves, rejoined
from onnx_autodiff.errors import AutodiffError, UsageError
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.blame import blaming_damage
from onnx_autodiff.graph.load import ModelLike, source_files, working_copy
from onnx_autodiff.graph.outputs import check_destination, files_at
from onnx_autodiff.options.declare import check_callback, declared, documented, filled, flag
from onnx_autodiff.options.running import CheckOptions, VerifyOptions
from onnx_autodiff.options.transforms import TARGETS, from_stored
from onnx_autodiff.pipeline import commands
from onnx_autodiff.prepare.expand.registry import expand_foreign
from onnx_autodiff.targets.target import Target, target_named
from onnx_autodiff.verification.bounded import ModelFile
from onnx_autodiff.verification.contract import Contract, contract_of, read_contract
from onnx_autodiff.verification.data import read_data
from onnx_autodiff.verification.derivatives.composed import Composed, is_composed
from onnx_autodiff.verification.derivatives.contraction import as_gradients, is_derivative
from onnx_autodiff.verification.differences.anchors import Anchors
from onnx_autodiff.verification.differences.examination import Examination, Progress, TrialMaker
from onnx_autodiff.verification.differences.locate import locate
from onnx_autodiff.verification.differences.rounding import Rounding
from onnx_autodiff.verification.differences.trial import Trial
from onnx_autodiff.verification.draws import pin_draws
from onnx_autodiff.verification.files import Bench, check_state, check_validity
from onnx_autodiff.verification.junit import write_junit
from onnx_autodiff.verification.report import Check, Report, Status
from onnx_autodiff.verification.target import backend_for, check_provider_is_used, ipu_for, target_checks
from onnx_autodiff.verification.training.checks import Training, check_record, check_update
from onnx_autodiff.verification.training.forward import is_for_training
from onnx_autodiff.verification.training.update import UPDATE_RTOL

_SHAPING_OPTIONS = ("of", "stop_gradient", "straight_through", "stitch", "target", "dim", "input_shape")


@documented(VerifyOptions)
def verify(
    model: ModelLike,
    derived: ModelLike | tuple[ModelLike, ModelLike] | None = None,
    *,
    progress: Callable[[str], None] | None = None,
    **options: Unpack[VerifyOptions],
) -> Report:
    """Check each gradient of `derived`, run on onnxruntime or OpenVINO, against float64 differences of `model`.

    A wrong gradient raises nothing until `Report.raise_for_failure` is called.

    Args:
        model: The source, as a path, an `onnx_ir.Model` or an `onnx.ModelProto`.
        derived: The model to check. By default, what `grad` writes with the same options. For `vjp`, both of its
            models, or the file of either.
        progress: Called with a line of text as each stage begins.

    Raises:
        AutodiffError: A file or an option is bad, or the source cannot be differentiated or run.
    """
    check_callback("progress", progress)
    settings = filled(VerifyOptions, options)
    deriving = {
        name: value for name, value in settings.items() if name in options and name not in declared(CheckOptions)
    }
    if derived is not None and (idle := [name for name in deriving if name not in ("target", "rules")]):
        raise UsageError(
            f"{flag(idle[0])} has no effect on a model that is already derived. Leave out one or the other."
        )
    provider = Provider.chosen(settings["provider"], settings["provider_option"]).in_full_precision()
    if not provider.is_cpu:
        start(provider)
    runtime = Runtime(provider, tuple(map(Path, settings["custom_ops"])))
    tell: Progress = progress or (lambda message: None)
    worker_of(os.getpid()).start()

    tell("reading the source" if derived is not None else "differentiating")
    source = working_copy(model)
    candidate = commands.derived("grad", source, deriving) if derived is None else _whole(derived)
    stored = None if isinstance(derived, tuple) or _is_half(candidate) else derived
    target = _target_of(candidate, settings["target"])
    backend = backend_for(target, options.get("provider"))
    ipu = ipu_for(target, settings["device"], settings["sdk_python"])
    if (junit := settings["junit"]) is not None:
        losses = (manifest.split_term(term)[1] for t in manifest.read(candidate) for term in t.options.get("loss", ()))
        given = files_at(settings["data"], *settings["custom_ops"], *settings["rules"], *losses)
        check_destination(Path(junit), [*source_files(source), *source_files(candidate), *given])

    with tempfile.TemporaryDirectory(prefix="onnx-autodiff-") as scratch, blaming_damage(source):
        bench = Bench(Path(scratch), runtime, settings["seed"], target, backend, tell)
        tell("checking the file")
        files = bench.source_file(source, "source.onnx", model), bench.derived_file(candidate, "derived.onnx", stored)
        validity = check_validity(files[0].path, files[1].path)
        check_provider_is_used(files[1])
        report = _examine(source, candidate, files, bench, settings)
        limits = list(target_checks(candidate, files[1], backend, ipu, report.rtol))

    report = replace(report, checks=(validity, *report.checks, *limits))
    if junit is not None:
        write_junit(report, Path(junit))
    return report


def _whole(derived: ModelLike | tuple[ModelLike, ModelLike]) -> ir.Model:
    if isinstance(derived, tuple):
        return rejoined(*map(working_copy, derived))
    model = working_copy(derived)
    if _is_half(model) and not isinstance(derived, str | os.PathLike):
        raise UsageError("this is only one of the two models of vjp. Give both, as a pair.")
    return _whole(files_for_halves(Path(str(derived)))) if _is_half(model) else model


def _is_half(model: ir.Model) -> bool:
    return (transform := manifest.last(model)) is not None and HALF in transform.options


def _target_of(derived: ir.Model, given: str) -> Target:
    """The one that it was written for, unless another than the default is given."""
    transform = manifest.last(derived)
    return target_named(from_stored(transform.options)["target"] if transform and given == TARGETS[0] else given)


def _examine(
    source: ir.Model, derived: ir.Model, files: tuple[ModelFile, ModelFile], bench: Bench, settings: VerifyOptions
) -> Report:
    rng, history = np.random.default_rng(bench.seed), manifest.read(derived)
    transform = history[-1] if history and history != manifest.read(source) else None
    if transform is not None:
        check_record(derived, transform)
    if transform is not None and transform.options.get("split") == "update":
        return Report((check_update(derived, files[1], rng),), (), UPDATE_RTOL, {}, (), (), ())
    composed, whole = (
        Composed(source, derived, settings["rules"]) if transform and is_composed(transform) else None,
        files[1],
    )
    if composed is not None:
        derived, transform = composed.basis, manifest.read(composed.basis)[-1]
        files = files[0], bench.source_file(derived, "basis.onnx")
    training = Training(source, derived, rng) if transform is not None and is_for_training(transform) else None
    if training is None:
        contract, forward, gradient, examined = read_contract(source, derived), source, derived, files
    else:
        contract, forward, gradient = training.contract, training.forward, training.gradient
        gradient_file = files[1] if gradient is derived else bench.derived_file(gradient, "gradient.onnx")
        examined = bench.source_file(forward, "forward.onnx"), gradient_file
    make_trial: TrialMaker = Trial
    if transform is not None and is_derivative(transform):
        contract, make_trial = as_gradients(contract, transform, training)
    checks = check_state(contract, derived)
    expand_foreign(contract.source)  # The engine uses the same expansions, so onnxruntime must confirm them.
    pin_draws(contract.source, bench.seed)
    given = read_data(state.carried_by(contract.source), contract.source.graph) | (training.given if training else {})
    given |= {} if settings["data"] is None else read_data(settings["data"], contract.source.graph)

    anchors = Anchors(contract.source, gradient, lambda revealing: bench.derived_file(revealing, "revealing.onnx"))
    examination = Examination(
        contract,
        *examined,
        anchors,
        Rounding(gradient, bench.runtime, bench.seed),
        (settings["rtol"], settings["atol"]),
        rng,
        bench.tell,
        make_trial,
    )
    examination.run(
        given,
        training.target_maker(bench) if training else None,
        smallest_batch=training.smallest_batch if training else 1,
        may_broadcast=not (transform and "examples" in transform.options),
    )
    if training is not None and examination.latest is not None:
        bench.tell("checking the loss and the update")
        checks += training.checks(*examination.latest, examination.tolerance.rtol, (*files, examined[1]), bench)
    if composed is not None and examination.latest is not None:
        trial, results = examination.latest
        checks.append(composed.check(whole, trial.feeds_for(contract), results, bench, examination.tolerance.rtol))

    suspects: list[str] = []
    if examination.failure is not None and transform is not None and not is_derivative(transform):
        options = {name: value for name, value in from_stored(transform.options).items() if name in _SHAPING_OPTIONS}

        def derive(wrt: list[str]) -> tuple[Contract, ModelFile]:
            inner, _ = commands.derive(
                "grad", forward, options | {"wrt": wrt, "rules": settings["rules"], "allow_zero": True}
            )
            return contract_of(contract.source, manifest.read(inner)[-1]), bench.derived_file(inner, "inner.onnx")

        bench.tell("finding where the error first appears")
        with contextlib.suppress(AutodiffError, RunError):  # The failure stands, with or without its place.
            suspects = locate(examination, examination.failure, derive)
    return _report(examination, checks, suspects, settings["strict"])


def _report(examination: Examination, checks: list[Check], suspects: list[str], strict: bool) -> Report:
    checks = [*examination.checks.values(), *checks]
    skipped = examination.branches_not_taken()
    if owed := skipped if strict else examination.missed_branches():
        reason = f"no input entered {owed[0]}. Give inputs that do with --data"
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
