"""A second opinion on a gradient that fails: is its formula wrong, or has its own arithmetic rounded it away?

`1 - y * y` for a saturated Tanh, or a sum that cancels, leaves little but rounding in float32. So the derived model is
run in float64 too. That run must match the differences, which a wrong formula never does. Running
it again with every result shaken by a rounding error shows how far the real run may then be from it.
"""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import PLAIN, Runtime
from onnx_autodiff.errors import AutodiffError
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.prepare.expand.registry import expand_foreign
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.verification.budget import Budget
from onnx_autodiff.verification.contract import Contract
from onnx_autodiff.verification.differences.judge import Claim, Judge
from onnx_autodiff.verification.differences.tolerance import Tolerance
from onnx_autodiff.verification.differences.trial import Trial, typed
from onnx_autodiff.verification.draws import pin_draws
from onnx_autodiff.verification.reference.interpreter import Interpreter
from onnx_autodiff.verification.report import Check, Status
from onnx_autodiff.verification.values import Datum, is_float, norm

_SHAKEN_RUNS, _MARGIN = 3, 3
_MEASURABLE = 1e-3  # The part of the model's own rounding that float64 differences still resolve.
# These round to whole numbers. onnxruntime's error is that of a result of this size, however small the true one.
_SATURATING = {"Exp": 0.0, "Softmax": 0.0, "Tanh": 0.0, "Erf": 0.0, "Sigmoid": 0.1}


class Rounding:
    def __init__(self, derived: ir.Model, runtime: Runtime, seed: int) -> None:
        self._derived, self._runtime, self._seed = derived, runtime, seed
        self._latest: tuple[Trial, list[dict[str, Datum]]] | None = None

    def reconsider(
        self, failed: Check, claim: Claim, trial: Trial, contract: Contract, judge: Judge, budget: Budget
    ) -> Check:
        if self._latest is None or self._latest[0] is not trial:
            self._latest = trial, self._runs(trial.feeds_for(contract), judge.tolerance, budget)
        ports = {claim.value: contract.gradients[claim.value]}
        claims = [found for run in self._latest[1] for found in trial.claims(ports, {PLAIN: run})[0]]
        if len(claims) <= _SHAKEN_RUNS or not all(found.is_finite for found in (claim, *claims)):
            return failed
        exact = claims[0].first.astype(np.float64)
        spread = max(norm(shaken.first - exact) for shaken in claims[1:])
        gap = max(norm(gradient - exact) for gradient in claim.gradients.values())
        if gap > _MARGIN * spread:
            return failed
        verdict = judge.down_to(claims[0], _MEASURABLE * spread)
        if verdict.status is not Status.PASS:
            return failed if verdict.status is Status.FAIL else verdict
        if gap <= judge.tolerance.rtol * judge.ordinary_size:
            return replace(verdict, reason="right but for rounding: the same nodes match in float64")
        return replace(
            failed, status=Status.INCONCLUSIVE, reason="at these inputs, rounding alone moves the gradient this much"
        )

    def _runs(self, feeds: dict[str, Datum], tolerance: Tolerance, budget: Budget) -> list[dict[str, Datum]]:
        """The exact run, then the shaken ones. There are none if the reference cannot run the derived model."""
        rng = np.random.default_rng(self._seed)

        def shake(node: ir.Node, y: Datum) -> Datum:
            if not isinstance(y, np.ndarray) or not is_float(y) or node.op_type == "Constant":
                return y
            is_rounded = (y % 0.125 > 0) | (node.op_type in _SATURATING)  # Sizes and masks are exact.
            size = np.where(is_rounded, np.maximum(np.abs(y), _SATURATING.get(node.op_type, 0)), 0)
            return np.asarray(y + tolerance.rounding * size * rng.standard_normal(y.shape))

        with contextlib.suppress(AutodiffError, RunError):
            model = prepared_copy(self._derived)
            expand_foreign(model)
            pin_draws(model, self._seed)
            interpreter = Interpreter(model, (), self._runtime, tolerance.rtol)
            interpreter.budget = budget
            record = interpreter.record({x: feeds[name_of(x)] for x in model.graph.inputs if x.name in feeds})
            runs = itertools.chain(
                [record.values], (interpreter.replay(record, {}, shake) for _ in range(_SHAKEN_RUNS))
            )
            return [{name_of(y): typed(values[y], y) for y in model.graph.outputs} for values in runs]
        return []
