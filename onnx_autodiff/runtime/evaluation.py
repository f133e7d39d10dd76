"""The loss on held-out data, as the exported model will have it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.manifest import Scaling
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.step_model import StepLike, read_step
from onnx_autodiff.runtime.stepper import Stepper
from onnx_autodiff.training.inference import forward_pass


class Evaluator:
    """The forward pass of `step`, which it consumes. It reads the stepper's state, and cannot write it."""

    def __init__(self, step: ir.Model, stepper: Stepper) -> None:
        signature = stepper.signature
        self._results = signature.step.losses or [signature.loss]
        read = set(map(name_of, forward_pass(step, self._results).graph.inputs))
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
        self._stepper, self._session = stepper, load_consuming(step, stepper.runtime)

    def loss(self, batches: Iterable[Batch], ranks: Ranks) -> float:
        """`batches` are this rank's own, and checked. Each term is averaged by its own count."""
        sums = np.zeros((2, len(self._results)))
        for batch in batches:
            values, weights = self._measure(batch)
            sums += [values * weights, weights]
        ranks.add_up(sums.ravel())
        return float(np.sum(sums[0] / np.maximum(sums[1], 1)))

    def _measure(self, batch: Batch) -> tuple[Array, Array]:
        """The value of each result, and its weight in an average over batches."""
        stepper, objective, layout = self._stepper, self._stepper.objective, self._stepper.layout
        counts = objective.counts(batch, layout.count(batch))
        weights = np.array(
            objective.weights(counts) if len(self._results) == len(counts) - 1 else [objective.weight(counts)]
        )
        if layout.fixed in (None, counts[0]):
            return np.array(
                self._session.fetch(self._results, stepper.state.buffers, layout.converted(batch)), float
            ), weights
        scalings = [term.scaling for term in objective.terms]
        if layout.examples.doubt or Scaling.UNKNOWN in scalings or (len(self._results) == 1 and len(set(scalings)) > 1):
            raise UsageError(
                f"the model takes only batches of {layout.fixed}, and its loss for the last {counts[0]} examples "
                f"cannot be had apart. Give a multiple of {layout.fixed} examples to validate on."
            )
        # A batch that is filled with one example has that example's loss.
        assert layout.fixed is not None
        values, shares = np.swapaxes(
            [self._measure(layout.take(batch, np.full(layout.fixed, i))) for i in range(counts[0])], 0, 1
        )
        is_sum = np.array([scaling is Scaling.SUM for scaling in scalings[: len(self._results)]])
        return (values * shares).sum(0) / np.where(is_sum, layout.fixed, np.maximum(shares.sum(0), 1)), weights


def evaluator_for(step: StepLike, stepper: Stepper) -> Callable[[], Evaluator]:
    """It is made when it is first needed."""
    return functools.cache(lambda: Evaluator(read_step(step)[0], stepper))
