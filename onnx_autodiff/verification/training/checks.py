"""What `verify` adds for a model with a loss, a training mode or an optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import PLAIN, Setting
from onnx_autodiff.errors import FileError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of, required_inputs, values_by_name
from onnx_autodiff.graph.state import UP
from onnx_autodiff.graph.tensors import Array, read
from onnx_autodiff.options.losses import LOSSES
from onnx_autodiff.options.optimizers import hyperparameters
from onnx_autodiff.options.transforms import from_stored
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.training.kinds import ALONG_AN_AXIS, BY_EXAMPLE, CONTRASTIVE, TAKING_CHANCES, TAKING_LISTS
from onnx_autodiff.training.split import split_step
from onnx_autodiff.training.terms import Term
from onnx_autodiff.verification.bounded import ModelFile
from onnx_autodiff.verification.budget import Budget
from onnx_autodiff.verification.contract import contract_of
from onnx_autodiff.verification.differences.inputs import Feeds, Maker, by_name, table_lengths
from onnx_autodiff.verification.differences.tolerance import default_tolerance
from onnx_autodiff.verification.differences.trial import Trial
from onnx_autodiff.verification.files import Bench
from onnx_autodiff.verification.report import Check, Status
from onnx_autodiff.verification.training import formulas
from onnx_autodiff.verification.training.forward import forward_model, runnable
from onnx_autodiff.verification.training.update import MODEST_LOSS_SCALE, UpdateCheck
from onnx_autodiff.verification.values import Datum, as_float, distance, is_float

LOSS, BATCH_NORM, UPDATE = "loss matches its formula", "batch statistics", "update matches the optimizer"
ORIGINAL = "outputs match the untouched source"
LOSS_ONLY = "skipped rows do not count"


def check_record(derived: ir.Model, transform: manifest.Transform) -> None:
    """Refuse a step whose metadata does not describe it, since every check reads the model through that."""
    if (step := transform.step) is None:
        return
    graph, half = derived.graph, transform.options.get("split")
    weights, statistics = (set(transform.ports(role).values()) for role in (Role.WEIGHT, Role.STATISTIC))
    fed = {port.name for port in transform.inputs if port.role in manifest.STATE_ROLES}
    agreements = (
        {port.name for port in transform.inputs} <= set(map(name_of, graph.inputs)),
        {port.name for port in transform.outputs} <= set(map(name_of, graph.outputs)),
        {*step.gradients.values(), *step.statistics.values()} <= values_by_name(graph).keys(),
        step.hyperparameters.keys() == hyperparameters(from_stored(transform.options)).keys(),
        half == "gradient" or (weights, statistics) == (set(step.gradients), set(step.statistics)),
        half == "gradient" or fed == set(transform.ports(Role.NEXT)),
        statistics <= set(step.statistics),
    )
    if not all(agreements):
        raise FileError(f"the model's '{manifest.KEY}' metadata does not fit its graph. Derive the model again.")


def check_update(update: ir.Model, file: ModelFile, rng: np.random.Generator) -> Check:
    return _check(UPDATE, UpdateCheck(update, {}, rng).on_made_up_gradients(file))


class Training:
    """`gradient` is the model whose gradients are examined: `derived` itself, or its gradient half."""

    def __init__(self, source: ir.Model, derived: ir.Model, rng: np.random.Generator) -> None:
        self._source, self._rng = source, rng
        self._transform = transform = manifest.read(derived)[-1]
        is_whole = transform.step is not None and "split" not in transform.options
        halves: tuple[ir.Model, ir.Model | None] = split_step(derived) if is_whole else (derived, None)
        self.gradient, self._update = halves
        self._forward = forward = forward_model(source, derived, transform)
        self.forward = runnable(forward.model)
        self.given: Feeds = {value: np.array(rng.integers(2), np.int32) for value in forward.counters}
        # An adapter starts with one factor at zero, where the other's gradient is zero however it is computed.
        for value in forward.model.graph.inputs if forward.options["lora"] else ():
            if name_of(value).endswith(UP) and (shape := facts_of(value).static_shape):
                self.given[value] = (0.01 * rng.standard_normal(shape)).astype(facts_of(value).dtype.numpy())

        taken = set(map(name_of, self.gradient.graph.inputs))
        overrides: dict[str, Array | None] = dict.fromkeys(set(map(name_of, forward.model.graph.inputs)) - taken)
        if (scale := transform.ports(Role.OPTIMIZER).get("optimizer.loss_scale")) in taken:
            overrides[scale] = np.array(MODEST_LOSS_SCALE, np.float32)
        inputs = {value.name: value for value in forward.model.graph.inputs}
        fed = {name: inputs[port] for name, port in transform.ports(Role.WEIGHT).items() if port in inputs}
        contract = contract_of(forward.model, manifest.read(self.gradient)[-1], forward.sources | fed, forward.loss)
        self.contract = replace(contract, overrides=overrides)

    @property
    def smallest_batch(self) -> int:
        """With fewer rows, a contrastive loss has no rivals, and a batch no statistics."""
        if any(term.kind == CONTRASTIVE for term in self._forward.terms):
            return 6
        return 2 if self._transform.ports(Role.STATISTIC) else 1

    def target_maker(self, bench: Bench) -> Maker:
        """Targets are shaped by what the model predicts, which only a run tells."""
        forward = self._forward
        predictor = bench.source_file(runnable(forward.predictor), "predictor.onnx") if forward.targets else None
        taken = set(map(name_of, forward.predictor.graph.inputs))
        outputs = dict.fromkeys(term.output for term in forward.terms)

        def make(feeds: Feeds, budget: Budget) -> Feeds:
            assert predictor is not None
            ys = predictor.run({name: datum for name, datum in by_name(feeds).items() if name in taken}, PLAIN, budget)
            shapes = {output: y.shape for output, y in zip(outputs, ys.values())}
            lists: dict[str | None, Array] = {}
            for term in (term for term in forward.terms if term.kind in TAKING_LISTS):
                lists |= self._lists(term, shapes[term.output], by_name(feeds))
            return {
                target: lists[target.name] if target.name in lists else self._target(target, output, shapes[output])
                for target, output in forward.targets.items()
            }

        return Maker(list(forward.targets), make)

    def checks(
        self, trial: Trial, results: dict[str, Datum], rtol: float, files: tuple[ModelFile, ...], bench: Bench
    ) -> Iterator[Check]:
        """`results` are those of `gradient`. The `files` are the untouched source, the derived model and `gradient`."""
        forward, (original, whole, gradient) = self._forward, files
        if forward.keeps_outputs:
            yield _check(ORIGINAL, self._changed_outputs(original, trial, results, rtol))
        if forward.terms and all(term.kind in LOSSES for term in forward.terms):
            yield _check(LOSS, self._loss_faults(trial.record.values, rtol))
        if forward.batch_norms:
            yield _check(BATCH_NORM, self._batch_norm_faults(trial, results, rtol))
        for switch in self._transform.ports(Role.LOSS_ONLY).values():
            yield _check(LOSS_ONLY, self._changed_by(switch, gradient, trial, results, rtol))
        if self._update is not None:
            taken = set(map(name_of, self.gradient.graph.inputs))

            def run_gradient(feeds: dict[str, Datum], setting: Setting) -> dict[str, Datum]:
                return gradient.run({name: datum for name, datum in feeds.items() if name in taken}, setting)

            def faults(update: ir.Model) -> Iterator[str]:
                check = UpdateCheck(update, by_name(trial.feeds), self._rng)
                yield from check.on_real_gradients(whole, run_gradient, by_name(trial.feeds))
                yield from check.on_made_up_gradients(bench.derived_file(update, "update.onnx"))

            yield _check(UPDATE, faults(self._update))

    def has_formulas_for(self, axes: Mapping[ir.Value, int]) -> bool:
        terms = self._forward.terms
        return bool(terms) and all(t.kind in LOSSES and t.kind not in BY_EXAMPLE and t.output in axes for t in terms)

    def own_losses(self, values: Mapping[ir.Value, Datum], axes: Mapping[ir.Value, int], count: int) -> Array:
        """The loss of each example as a batch of one, from the formulas. `axes` tells where the examples lie."""
        losses = np.zeros(count)
        for term in self._forward.terms:
            parts = (np.split(x, count, axes[term.output]) for x in self._operands(term, values))
            losses += [self._formula(term, *example) for example in zip(*parts)]
        return losses

    def _operands(self, term: Term, values: Mapping[ir.Value, Datum]) -> tuple[Array, Array, Array]:
        """The output, the target, and where the positions are real. All have the output's rank."""
        y, found = values[term.output], term.found
        inputs = {name_of(value): values[value] for value in self._forward.model.graph.inputs}
        target = y if found.target is None else inputs[found.target]
        if lesson := self._forward.lessons[self._forward.terms.index(term)]:
            with np.errstate(all="ignore"):
                target = formulas.taught(term.kind, values[lesson], found, self._forward.options)
        if target.ndim < y.ndim and term.kind not in TAKING_LISTS:
            target = np.expand_dims(target, found.class_axis)
        return y, target, formulas.real_elements(found, inputs, y.shape)

    def _lists(self, term: Term, shape: tuple[int, ...], inputs: dict[str, Datum]) -> dict[str | None, Array]:
        """Groups of two rows if their number allows, or transcripts that the frames can hold."""
        found, options, rng = term.found, self._forward.options, self._rng
        if term.kind == CONTRASTIVE:
            rows = next((rows for rows in range(2, shape[0]) if shape[0] % rows == 0), shape[0])
            return {found.target: np.arange(shape[0] // rows)}
        classes, examples = found.class_axis % 3, found.examples_axis
        frames = shape[3 - classes - examples]
        lengths = np.maximum(frames - np.arange(shape[examples]) % 2, 1)
        real = formulas.real_elements(found, inputs | {str(found.lengths): lengths}, shape)
        most = (np.moveaxis(real, (examples, classes), (0, 2))[..., 0].sum(1, keepdims=True) + 1) // 2
        labels = (rng.integers(1, shape[classes], (shape[examples], (frames + 1) // 2)) + options["blank"]) % shape[
            classes
        ]
        return {
            found.lengths: lengths,
            found.target: np.where(np.arange(labels.shape[1]) < most, labels, options["ignore_index"]),
        }

    def _formula(self, term: Term, y: Array, target: Array, real: Array) -> float:
        with np.errstate(all="ignore"):
            return term.weight * formulas.loss(term.kind, y, target, real, term.found, self._forward.options)

    def _target(self, value: ir.Value, output: ir.Value, shape: tuple[int, ...]) -> Array:
        facts, options, rng = facts_of(value), self._forward.options, self._rng
        terms = [
            term for term in self._forward.terms if term.output is output and term.found.target in (None, value.name)
        ]
        kinds, along = {term.kind for term in terms}, [term for term in terms if term.kind in ALONG_AN_AXIS]
        axis = (along[0].found.class_axis if along else -1) % (len(shape) or 1)
        sizes = shape if facts.is_float else (*shape[:axis], *shape[axis + 1 :])
        if facts.shape is not None:  # The inputs of a loss model may have any rank.
            padded = (*sizes, *shape[len(sizes) :], *[2] * len(facts.shape))
            sizes = tuple(dim if isinstance(dim, int) else size for dim, size in zip(facts.shape, padded))
        if not facts.is_float:
            # A loss model's labels may count other classes than the output has.
            tables = [size if isinstance(size, int) else 2 for size in table_lengths(value, self._forward.model)]
            classes = min(tables, default=shape[axis] if shape else 2)
            if any(term.found.padding and term.found.padding.masks_classes for term in terms):
                classes = 1  # The first position of a made-up mask is never padding.
            target: Array = np.asarray(rng.integers(0, classes, sizes))
            if target.size > 2 and kinds <= set(LOSSES):
                target.flat[-1] = options["ignore_index"]
        elif kinds <= set(LOSSES) - {*TAKING_CHANCES, "kl"}:
            target = rng.standard_normal(sizes)
        else:
            target = rng.uniform(0.1, 0.9, sizes)
            target = target / target.sum(axis, keepdims=True) if "kl" in kinds and sizes == shape else target
        return np.asarray(target).astype(facts.dtype.numpy())

    def _changed_outputs(self, file: ModelFile, trial: Trial, results: dict[str, Datum], rtol: float) -> Iterator[str]:
        weights = self._transform.ports(Role.WEIGHT).values()
        taken = {name_of(v) for v in self._source.graph.inputs if not (v.is_initializer() and v.name in weights)}
        required = {name_of(value) for value in required_inputs(self._source.graph)}
        defaults = (v for v in self.contract.source.graph.inputs if v.name in required)  # Such as empty caches.
        feeds = {name_of(v): read(v.const_value) for v in defaults if v.const_value is not None}
        feeds |= {name: datum for name, datum in by_name(trial.feeds).items() if name in taken}
        if self._forward.options["dtype"]:
            types = {value.name: value.dtype.numpy() for value in self._source.graph.inputs if value.dtype}
            feeds = {name: as_float(x, types[name]) if is_float(x) else x for name, x in feeds.items()}
            rtol = max(rtol, default_tolerance(prepared_copy(self._source)).rtol)
        for name, wanted in file.run(feeds, PLAIN).items():
            if distance(results.get(self._transform.ports(Role.RENAMED).get(name, name)), wanted) > rtol:
                yield f"'{name}' differs from the source's"

    def _changed_by(
        self, switch: str, gradient: ModelFile, trial: Trial, results: dict[str, Datum], rtol: float
    ) -> Iterator[str]:
        got = gradient.run(trial.feeds_for(self.contract) | {switch: np.array(True)}, PLAIN)
        for port in manifest.read(self.gradient)[-1].outputs:
            is_kept = port.role in (Role.LOSS, Role.GRADIENT, Role.OBSERVED)
            if is_kept and not distance(got[port.name], results[port.name]) <= rtol:
                yield f"'{port.name}' changes with {switch}"

    def _loss_faults(self, values: dict[ir.Value, Datum], rtol: float) -> Iterator[str]:
        total = sum(self._formula(term, *self._operands(term, values)) for term in self._forward.terms)
        (loss,) = (values[value] for value in self.contract.seeds)
        # The formula takes the logarithm of a probability that may have rounded to 0, which the model avoids.
        if np.isfinite(total) and distance(loss, np.array(total)) > rtol:
            yield f"the loss is {loss:.6g}, but its formula gives {total:.6g}"

    def _batch_norm_faults(self, trial: Trial, results: dict[str, Datum], rtol: float) -> Iterator[str]:
        assert self._transform.step is not None
        values, fed, running = trial.record.values, by_name(trial.feeds), {}
        for node in self._forward.batch_norms:
            y, observed = formulas.batch_norm(values[node.x], values[node.scale], values[node.bias], node.epsilon)
            if distance(values[node.y], y) > rtol:
                yield f"'{node.y.name}' is not normalized by the batch's statistics"
            for name, now in zip(node.statistics, observed):
                fed[name] = running[name] = node.momentum * fed[name] + (1 - node.momentum) * now
        for name, wanted in running.items():
            if distance(results.get(self._transform.step.statistics[name]), wanted) > rtol:
                yield f"the running statistic '{name}' does not move towards the batch's"


def _check(name: str, faults: Iterable[str]) -> Check:
    try:
        fault = next(iter(faults), None)
    except RunError as error:
        return Check(name, Status.INCONCLUSIVE, str(error))
    return Check(name, Status.PASS) if fault is None else Check(name, Status.FAIL, fault)
