"""Checking tangents, Jacobians, Hessians and per-example gradients against differences of the source.

Each is contracted with random vectors until it is the gradient of one number, which differences of the source give.
The judge of gradients then decides. A wrong element anywhere moves the contraction.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.manifest import Role, Transform
from onnx_autodiff.graph.scopes import defined_in, name_of
from onnx_autodiff.prepare.pipeline import prepare
from onnx_autodiff.verification.anchors import Anchors
from onnx_autodiff.verification.contract import contract_of
from onnx_autodiff.verification.data import DataLike, read_data
from onnx_autodiff.verification.derivatives_examples import Examples, LossTraining
from onnx_autodiff.verification.derivatives_trials import TRIALS, DerivativeTrial
from onnx_autodiff.verification.draws import pin_draws
from onnx_autodiff.verification.examination import Examination
from onnx_autodiff.verification.files import Bench, check_state
from onnx_autodiff.verification.forward import is_for_training
from onnx_autodiff.verification.inputs import Feeds
from onnx_autodiff.verification.reference.foreign import expand_foreign
from onnx_autodiff.verification.report import Check
from onnx_autodiff.verification.runtime import ModelFile

# A second difference has only what digits the first has left.
_FLOOR, _RESOLUTION = 1e-6, 3e-10


def is_derivative(transform: Transform) -> bool:
    """Whether it wrote anything but plain gradients."""
    return transform.name in TRIALS and (transform.name != "grad" or bool(transform.options.get("per_sample")))


def examine_derivative(
    source: ir.Model,
    derived: ir.Model,
    files: tuple[ModelFile, ModelFile],
    bench: Bench,
    data: DataLike | None,
    overrides: tuple[float | None, float | None],
) -> tuple[Examination, list[Check]]:
    rng, transform = np.random.default_rng(bench.seed), manifest.read(derived)[-1]
    options, (original, derived_file) = transform.options, files
    training = LossTraining(source, derived, rng) if is_for_training(transform) else None
    if training is None:
        contract = contract_of(prepare(source, options.get("dim", ()), options.get("input_shape", ())), transform)
    else:
        contract, files = training.contract, (bench.source_file(training.forward, "forward.onnx"), derived_file)
    # The contract of the same model's gradient looks up `wrt`, and complains of a name that the source lacks.
    as_gradients = tuple(manifest.Port(name, Role.GRADIENT, name) for name in options["wrt"])
    wrt = contract_of(contract.source, replace(transform, outputs=as_gradients)).gradients
    checked = {y: name_of(y) for y in contract.seeds} if transform.name == "jvp" else wrt
    contract = replace(contract, gradients=checked)

    checks = check_state(contract, derived)
    expand_foreign(contract.source)
    pin_draws(contract.source, bench.seed)
    given = read_data(state.carried_by(contract.source), contract.source.graph) | (training.given if training else {})
    given |= {} if data is None else read_data(data, contract.source.graph)
    values: Mapping[str, ir.Value] = {name_of(value): value for value in defined_in(contract.source.graph)}
    examples = Examples(options["examples"], values, training) if options.get("examples") else None
    make_trial = functools.partial(TRIALS[transform.name], transform, list(wrt), examples)

    class OfDerivative(Examination):
        def new_trial(self, feeds: Feeds) -> DerivativeTrial:
            return make_trial(self.contract, self._interpreter, feeds, self._rng)

    anchors = Anchors(contract.source, derived, lambda revealing: bench.derived_file(revealing, "revealing.onnx"))
    examination = OfDerivative(contract, *files, anchors, overrides, rng, bench.tell)
    if transform.name in ("hvp", "hessian"):
        tolerance = examination.tolerance
        examination.tolerance = replace(tolerance, floor=max(tolerance.floor, _FLOOR), resolution=_RESOLUTION)
    examination.run(given, training.target_maker(bench) if training else None)
    if training is not None and examination.latest is not None:
        rtol = examination.tolerance.rtol
        checks += training.checks(*examination.latest, rtol, (original, derived_file, derived_file), bench)
    return examination, checks
