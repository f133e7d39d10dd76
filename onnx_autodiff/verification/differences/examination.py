"""Running trials until every gradient is decided, and keeping the score."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import PLAIN, TUNED, Setting
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.scopes import name_of, places
from onnx_autodiff.verification.bounded import BoundedSession, ModelFile
from onnx_autodiff.verification.budget import Budget
from onnx_autodiff.verification.contract import Contract
from onnx_autodiff.verification.differences.anchors import Anchors
from onnx_autodiff.verification.differences.branches import Branches
from onnx_autodiff.verification.differences.inputs import Feeds, InputMaker, Maker, by_name
from onnx_autodiff.verification.differences.judge import Claim, Judge
from onnx_autodiff.verification.differences.rounding import Rounding
from onnx_autodiff.verification.differences.tolerance import default_tolerance
from onnx_autodiff.verification.differences.trial import Outputs, Trial
from onnx_autodiff.verification.reference.interpreter import Interpreter, NodeError
from onnx_autodiff.verification.reference.operators import Evaluator
from onnx_autodiff.verification.report import Check, Status
from onnx_autodiff.verification.values import Datum, flatten, shape_of

Progress = Callable[[str], None]
TrialMaker = Callable[[Contract, Interpreter, Feeds, np.random.Generator], Trial]

SOURCE_RUNS = "source runs"
OUTPUTS = "outputs unchanged"
REFERENCE = "reference matches the source"

_TRIALS = 2
_SPARE_TRIALS = 2  # For gradients that a kink left undecided.
_MOST_FAILURES = 10  # One wrong rule spoils every gradient before it, and each takes many runs to confirm.


@dataclass(frozen=True)
class Failure:
    trial: Trial
    settings: tuple[Setting, ...]
    value: ir.Value


class Examination:
    def __init__(
        self,
        contract: Contract,
        source: ModelFile,
        derived: ModelFile,
        anchors: Anchors,
        rounding: Rounding,
        overrides: tuple[float | None, float | None],
        rng: np.random.Generator,
        progress: Progress,
        make_trial: TrialMaker,
    ) -> None:
        self.contract, self._source, self._derived = contract, source, derived
        self._overrides, self._rng, self._progress = overrides, rng, progress
        self._anchors, self._rounding, self._make_trial = anchors, rounding, make_trial
        self._verdicts: dict[ir.Value, list[Check]] = defaultdict(list)
        self._branches = Branches(contract, (), ())
        self._defaults = default_tolerance(contract.source)
        if contract.is_second_order:
            self._defaults = self._defaults.for_second_differences()
        self._interpreter = Interpreter(
            contract.source, contract.stopped, source.runtime, self._defaults.rtol, contract.straight_through
        )
        self.tolerance = self._defaults.overridden(*overrides)
        self.checks: dict[str, Check] = {}
        self.input_shapes: list[dict[str, object]] = []
        self.failure: Failure | None = None
        self.latest: tuple[Trial, dict[str, Datum]] | None = None  # With the derived model's results.

    def run(self, given: Feeds, last: Maker | None, *, smallest_batch: int, may_broadcast: bool) -> None:
        budget = self._interpreter.budget = Budget.of(self.contract.source, given.values())
        try:  # A device may go on without a word where an input is out of range.
            session = self._source.runtime.preferring_cpu(lambda on: BoundedSession(self._source.path, on, budget))
        except RunError as error:
            lacks_kernel = "not a registered" in str(error) or "find an implementation" in str(error)
            remedy = ". Give --custom-ops, or a --provider that has the kernel" * lacks_kernel
            self._note(
                SOURCE_RUNS, Status.INCONCLUSIVE, [f"onnxruntime cannot load the source itself: {error}{remedy}"]
            )
            return
        maker = InputMaker(self.contract.source, given, session, budget, self._rng, last, smallest_batch)
        self._branches = Branches(self.contract, maker.missing, maker.free)
        try:
            for index, feeds in enumerate(itertools.islice(maker, _TRIALS + _SPARE_TRIALS if maker.missing else 1)):
                self._try(feeds, f"inputs {index + 1}")
                if self._is_over(index + 1):
                    break
            for feeds in itertools.chain(maker.broadcasting() if may_broadcast else (), self._into_branches(maker)):
                if self._has_fault():
                    break
                self._try(feeds, f"inputs {len(self.input_shapes) + 1}")
        except NodeError as error:
            self._note(REFERENCE, Status.INCONCLUSIVE, [f"the reference cannot compute {error}"])
        except RunError as error:
            if given and not maker.missing and not self.input_shapes:
                raise UsageError(f"the source does not run on the inputs from --data: {error}.") from error
            names = ", ".join(f"'{value.name}'" for value in maker.missing)
            remedy = f". Give {names} with --data" if names else ""
            self._note(SOURCE_RUNS, Status.INCONCLUSIVE, [f"the source refuses the inputs tried: {error}{remedy}"])

    def gradients(self) -> list[Check]:
        """One fault condemns a gradient, and otherwise one decided trial clears it."""

        def weight(check: Check) -> tuple[int, float]:
            return [Status.INCONCLUSIVE, Status.PASS, Status.FAIL].index(check.status), check.error or 0

        unchecked = ([Check(name_of(value), Status.INCONCLUSIVE, "not checked")] for value in self.contract.gradients)
        rows = [max(self._verdicts[v] or other, key=weight) for v, other in zip(self.contract.gradients, unchecked)]
        return sorted(rows, key=lambda check: (-check.status.gravity, -(check.error or 0)))

    def evaluators(self) -> dict[str, list[str]]:
        return {evaluator.value: sorted(names) for evaluator, names in sorted(self._interpreter.replayed.items())}

    def branches_not_taken(self) -> list[str]:
        """The outermost subgraphs that no trial entered."""
        skipped = self._branches.skipped()
        where = places(self.contract.source) if skipped else {}
        return [where[graph] for graph in skipped]

    def missed_branches(self) -> list[str]:
        """Those of them that a gradient passes, and that the user did not rule out."""
        missed = self._branches.missed()
        where = places(self.contract.source) if missed else {}
        return [where[graph] for graph in missed]

    def judge(self, trial: Trial, claims: list[Claim]) -> Judge:
        return Judge(trial.objective(), claims, self.tolerance, self._rng)

    def _into_branches(self, maker: InputMaker) -> Iterator[Feeds]:
        """Inputs that each enter a branch which none before them did."""
        sought: set[ir.Graph] = set()
        while not self._has_fault() and (
            left := [item for item in self._branches.missed().items() if item[0] not in sought]
        ):
            graph, deciders = left[0]
            sought.add(graph)
            self._progress("looking for inputs that enter each branch")
            for feeds in maker.steering(deciders):
                if self._enters(graph, feeds):
                    yield feeds
                    break

    def _enters(self, graph: ir.Graph, feeds: Feeds) -> bool:
        with contextlib.suppress(NodeError, UsageError):  # The second is for the budget.
            return graph in self._interpreter.record(feeds).graphs_run
        return False

    def _try(self, feeds: Feeds, label: str) -> None:
        contract, self.latest = self.contract, None
        self._progress(f"{label}: running the source")
        self.input_shapes.append(
            {name_of(v): shape_of(datum) for v, datum in feeds.items() if v not in contract.weights}
        )
        source = {setting: self._source.run(by_name(feeds), setting) for setting in (PLAIN, TUNED)}
        trial = self._make_trial(contract, self._interpreter, feeds, self._rng)
        self._branches.entered |= trial.record.graphs_run
        self._progress(f"{label}: running the derived model")
        runs, budget = f"runs on {self._derived.runner}", self._interpreter.budget.for_derived()
        try:
            derived = {setting: self._derived.run(trial.feeds_for(contract), setting, budget) for setting in source}
        except RunError as error:
            self._note(runs, Status.FAIL, [str(error)])
            return
        self._note(runs, Status.FAIL, [])
        self.latest = trial, derived[PLAIN]
        rtol = max(self._defaults.rtol, self.tolerance.rtol)
        self._note(OUTPUTS, Status.FAIL, trial.output_faults(contract, source, derived, rtol))
        outputs = list(contract.source.graph.outputs)
        self._progress(f"{label}: comparing gradients")
        self._fit_tolerance_to_reference(trial)
        views = [(trial, derived)]
        if self._anchors:
            if not any(trial.reference_faults(source[PLAIN], outputs, rtol)) and self._accept_all(trial, derived):
                self._note(REFERENCE, Status.INCONCLUSIVE, [])
                return
            seen = {s: self._anchors.observe(trial.feeds_for(contract), s, derived[s], rtol) for s in derived}
            views = [(trial.anchored(seen[setting]), {setting: derived[setting]}) for setting in derived]
        if self._note(REFERENCE, Status.INCONCLUSIVE, views[0][0].reference_faults(source[PLAIN], outputs, rtol)):
            self._judge_each(views, label)

    def _accept_all(self, trial: Trial, derived: Outputs) -> bool:
        claims, malformed = trial.claims(self.contract.gradients, derived)
        passes = None if malformed else self.judge(trial, claims).accepts(claims)
        for claim, check in zip(claims, passes or ()):
            self._verdicts[claim.value].append(check)
        return passes is not None

    def _judge_each(self, views: list[tuple[Trial, Outputs]], label: str) -> None:
        """A gradient passes this trial only if it does so under every setting."""
        found: dict[ir.Value, list[Check]] = defaultdict(list)
        for trial, derived in views:
            claims, malformed = trial.claims(self.contract.gradients, derived)
            failures, judge, by_value = 0, self.judge(trial, claims), {claim.value: claim for claim in claims}
            for done, (value, check) in enumerate(itertools.chain(malformed.items(), judge.verdicts(claims)), start=1):
                if check.status is Status.FAIL and value in by_value:
                    budget = self._interpreter.budget.for_derived()
                    check = self._rounding.reconsider(check, by_value[value], trial, self.contract, judge, budget)
                self._progress(f"{label}: comparing gradients ({done} of {len(self.contract.gradients)} done)")
                found[value].append(check)
                if check.status is Status.FAIL:
                    self.failure, failures = self.failure or Failure(trial, tuple(derived), value), failures + 1
                if failures == _MOST_FAILURES:
                    break
            if failures:
                break
        for value, checks in found.items():
            self._verdicts[value].append(max(checks, key=lambda check: (check.status.gravity, check.error or 0)))

    def _fit_tolerance_to_reference(self, trial: Trial) -> None:
        """A replay that moves nothing shows whether any gradient must pass through a float32 kernel."""
        values = trial.record.values
        self._interpreter.replay(trial.record, {v: np.zeros(flatten(values[v]).size) for v in self.contract.gradients})
        if Evaluator.FLOAT32 in self._interpreter.replayed:
            self.tolerance = self._defaults.for_float32_reference().overridden(*self._overrides)

    def _has_fault(self) -> bool:
        has_failed = any(check.status is Status.FAIL for check in self.gradients())
        return has_failed or any(check.status is not Status.PASS for check in self.checks.values())

    def _is_over(self, trials: int) -> bool:
        return self._has_fault() or (
            trials >= _TRIALS and all(check.status is Status.PASS for check in self.gradients())
        )

    def _note(self, name: str, status: Status, faults: Iterable[str]) -> bool:
        """Record a check that has this status if there is a fault, and say whether it passed."""
        fault = next(iter(faults), None)
        self.checks[name] = Check(name, Status.PASS) if fault is None else Check(name, status, fault)
        return fault is None
