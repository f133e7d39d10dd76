"""The loss on held-out data, as the exported model will have it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import onnx_ir as ir

from onnx_autodiff.errors import AutodiffWarning
from onnx_autodiff.graph.scopes import is_used, name_of
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.session import Session
from onnx_autodiff.runtime.stepper import Stepper
from onnx_autodiff.training.inference import restore_inference


class Evaluator:
    """The forward pass of `step`, which it consumes. It reads the stepper's state, and cannot write it."""

    def __init__(self, step: ir.Model, stepper: Stepper) -> None:
        signature, graph = stepper.signature, step.graph
        restore_inference(step)
        graph.outputs[:] = [value for value in graph.outputs if value.name == signature.loss]
        erase_dead_code(step)
        graph.inputs[:] = [value for value in graph.inputs if is_used(value) or value.is_initializer()]
        read = set(map(name_of, graph.inputs))
        if signature.seed in read or not signature.step.statistics.keys() <= read:
            kept = "the masks of Dropout" if signature.seed in read else "each batch's own statistics"
            message = f"validation keeps {kept} in this model, so the exported model's loss may differ."
            warnings.warn(message, AutodiffWarning, stacklevel=3)
        self._stepper, self._session = stepper, Session(step, stepper.device)

    def loss(self, batches: Iterable[Batch], ranks: Ranks) -> float:
        """`batches` are this rank's own, and checked."""
        stepper, total, weights = self._stepper, 0.0, 0
        for batch in map(stepper.layout.converted, batches):
            (loss,) = self._session.fetch([stepper.signature.loss], stepper.buffers, batch)
            weight = stepper.objective.weight(stepper.objective.counts(batch, stepper.layout.count(batch)))
            total, weights = total + float(loss) * weight, weights + weight
        total, all_weights = ranks.total([total, weights])
        return total / max(all_weights, 1)
