"""The loss and the metrics on held-out data, as the exported model will have them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.edits.head import FEATURES
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.manifest import Scaling
from onnx_autodiff.graph.scopes import name_of, values_by_name
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.layout import Batch, Layout
from onnx_autodiff.runtime.metrics import LOSS, PERPLEXITY, Metrics, measure_for
from onnx_autodiff.runtime.objective import Objective
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.step_model import StepLike, read_step
from onnx_autodiff.runtime.stepper import Stepper
from onnx_autodiff.training.inference import forward_pass

Fetch = Callable[[Sequence[str], Batch], list[Array]]


class Evaluator:
    """`fetch` runs the forward pass. It can give the `losses`, one for each term or one for all, and the `others`."""

    def __init__(
        self, fetch: Fetch, losses: Sequence[str], others: Sequence[str], objective: Objective, layout: Layout
    ) -> None:
        self.fetch, self.others, self._losses, self._objective, self._layout = fetch, others, losses, objective, layout
        terms = objective.terms
        self._measures = [(term, measure) for term in terms if term.output in others and (measure := measure_for(term))]
        self._perplexed = objective.likelihoods if len(losses) == len(terms) else {}
        named = [(term.output, name) for term, measure in self._measures for name in measure.names]
        self.names = [LOSS]
        for output, name in (*named, *((terms[index].output, PERPLEXITY) for index in self._perplexed)):
            self.names.append(f"{output}.{name}" if name in self.names else name)

    def metrics(self, batches: Iterable[Batch], ranks: Ranks) -> Metrics:
        """`batches` are this rank's own, and checked. Each term is averaged by its own count."""
        sums, tallies = np.zeros((2, len(self._losses))), []
        for batch in batches:
            values, weights, tally = self._measure(batch)
            sums += [values * weights, weights]
            tallies.append(tally)
        ranks.add_up(sums.ravel())
        means = sums[0] / np.where(sums[1], sums[1], 1)
        by_measure = zip(*(tally for own in ranks.gathered(tallies) for tally in own))
        numbers = [
            x
            for (_, measure), own in zip(self._measures, by_measure)
            for x in measure.summary(measure.combined([*own]))
        ]
        with np.errstate(over="ignore"):
            numbers += [np.exp(means[index] / weight) for index, weight in self._perplexed.items()]
        return dict(zip(self.names, map(float, [means.sum(), *numbers])))

    def _measure(self, batch: Batch) -> tuple[Array, Array, list[Array]]:
        """The value of each loss, its weight in an average over batches, and the tallies."""
        objective, layout = self._objective, self._layout
        counts = objective.counts(batch, examples := layout.count(batch))
        weights = np.array(
            objective.weights(counts) if len(self._losses) == len(counts) - 1 else [objective.weight(counts)]
        )
        if layout.fixed in (None, examples):
            names = list(dict.fromkeys([*self._losses, *(term.output for term, _ in self._measures)]))
            got, batch = dict(zip(names, self.fetch(names, batch))), layout.converted(batch)
            tallies = [
                measure.tally(got[term.output].astype(float), batch, term, objective)
                for term, measure in self._measures
            ]
            return np.array([got[name] for name in self._losses], float), weights, tallies
        scalings = [term.scaling for term in objective.terms]
        if layout.examples.doubt or Scaling.UNKNOWN in scalings or (len(self._losses) == 1 and len(set(scalings)) > 1):
            raise UsageError(
                f"the model takes only batches of {layout.fixed}, and its loss for the last {examples} examples "
                f"cannot be had apart. Give a multiple of {layout.fixed} examples to validate on."
            )
        # A batch that is filled with one example has that example's loss.
        assert layout.fixed is not None
        each = [self._measure(layout.take(batch, np.full(layout.fixed, index))) for index in range(examples)]
        values, shares = (np.array([own[part] for own in each]) for part in (0, 1))
        is_sum = np.array([scaling is Scaling.SUM for scaling in scalings[: len(self._losses)]])
        divisors = np.where(is_sum, layout.fixed, np.where(shares.sum(0), shares.sum(0), 1))
        tallies = [np.sum(own, 0) / layout.fixed for own in zip(*(tally for *_, tally in each))]
        return (values * shares).sum(0) / divisors, weights, tallies


def evaluator_for(step: StepLike, stepper: Stepper) -> Callable[[], Evaluator]:
    """It is made when it is first needed."""
    return functools.cache(lambda: _of_step(read_step(step)[0], stepper))


def _of_step(step: ir.Model, stepper: Stepper) -> Evaluator:
    """It consumes `step`. It reads the stepper's state, and cannot write it."""
    signature, values = stepper.signature, values_by_name(step.graph)
    losses = signature.step.losses or [signature.loss]
    wanted = [*(term.output for term in stepper.objective.terms if measure_for(term)), FEATURES]
    others = [name for name in dict.fromkeys(wanted) if name in values]
    read = set(map(name_of, forward_pass(step, [*losses, *others]).graph.inputs))
    is_masked = signature.seed in read and not signature.step.has_noise
    if is_masked or not signature.step.statistics.keys() <= read:
        kept, option = (
            ("the masks of Dropout", "--dropout off")
            if is_masked
            else ("each batch's own statistics", "--batchnorm frozen")
        )
        raise UsageError(
            f"this step model always computes with {kept}, so it cannot give the exported model's loss. "
            f"Validate with a step model for the default target, or write this one with {option}."
        )
    if stepper.prefix is not None:
        stepper.prefix.remove_from(step)
    session = load_consuming(step, stepper.runtime)

    def fetch(names: Sequence[str], batch: Batch) -> list[Array]:
        return session.fetch(names, stepper.state.buffers, stepper.feeds(batch))

    return Evaluator(fetch, losses, others, stepper.objective, stepper.layout)
