"""Taking steps."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.devices import hold
from onnx_autodiff.backends.session import Runtime, view
from onnx_autodiff.graph.manifest import Examples
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.layout import Batch, Layout
from onnx_autodiff.runtime.lookups import check_indices, table_rows
from onnx_autodiff.runtime.objective import Objective
from onnx_autodiff.runtime.prefix import Prefix
from onnx_autodiff.runtime.step_model import Signature


@dataclass(frozen=True)
class Outcome:
    """Of one step, over all ranks. `weight` is that of its loss in an average."""

    loss: float
    is_applied: bool
    weight: float


class Parts(NamedTuple):
    """`models` are a whole step or its halves. A stepper consumes them and `state`, and takes the `prefix` out."""

    models: list[ir.Model]
    state: Mapping[str, Array]
    runtime: Runtime
    examples: Examples
    prefix: Prefix | None


class Stepper(abc.ABC):
    def __init__(self, parts: Parts) -> None:
        models, state, runtime, examples, prefix = parts
        self.signature = signature = Signature.of(models)
        self.runtime, graph = runtime, models[0].graph
        inputs = [value for value in graph.inputs if value.name in signature.data]
        self.objective = Objective(signature.record, examples.scalings)
        self.layout = Layout(inputs, examples, [name_of(value) for value in graph.inputs if value.is_initializer()])
        self.table_rows = table_rows(value for value in inputs if value.name not in self.objective.labels)
        (loss_type,) = (value.dtype.numpy() for value in graph.outputs if value.name == signature.loss and value.dtype)
        self._loss, self._applied, self._rate = np.zeros((), loss_type), np.zeros((), bool), np.zeros((), np.float32)
        self.state = hold({name: state[name] for name in signature.following}, runtime.provider)
        self.prefix = prefix
        if prefix is not None:
            prefix.remove_from(models[0])
        self._forward = self.state.load(models[0], signature.following if len(models) == 1 else {}, runtime)
        self._forward.require_provider()

    def checked(
        self,
        data: object,
        subject: str,
        batch_size: int | None = None,
        before_running: Callable[[Batch], None] | None = None,
    ) -> Batch:
        """`data` as arrays that the model can take in batches. By default it is one batch."""
        layout = self.layout
        ranks = {name: None if field.shape is None else len(field.shape) for name, field in layout.fields.items()}
        given = layout.selected(data, subject).items()
        arrays = layout.checked(
            {name: self.objective.as_labels(name, x, ranks[name], subject) for name, x in given}, subject
        )
        check_indices(arrays, self.table_rows, subject)
        if before_running is not None:
            before_running(arrays)

        def scores_for(outputs: list[str]) -> list[Array]:
            # An exporter's Squeeze may take a batch of one for no batch. More than a batch would raise the peak.
            count = layout.count(arrays)
            rows = np.arange(layout.fixed or min(2, batch_size or count)) % count
            trial = layout.converted(arrays if layout.examples.doubt else layout.take(arrays, rows))
            feeds = {**self.feeds(self.objective.unlabelled(trial)), self.signature.rate: self._rate}
            return self._forward.fetch(outputs, self.state.buffers, feeds)

        self.objective.check(arrays, subject, scores_for)
        return arrays

    def feeds(self, batch: Batch) -> Batch:
        batch = self.layout.converted(batch)
        return batch if self.prefix is None or not self.layout.count(batch) else self.prefix.completed(batch)

    def step(self, share: Batch, examples: int, rate: float) -> Outcome:
        """`share` is this rank's part of a checked batch, and holds that many examples."""
        self._rate[()] = rate
        share = self.feeds(share)
        counts = self._run(share, self.objective.counts(share, examples))
        return Outcome(float(self._loss), bool(self._applied), self.objective.weight(counts))

    @abc.abstractmethod
    def _run(self, share: Batch, counts: list[float]) -> list[float]:
        """Replace the state, and write `_loss` and `_applied`. Returns the counts of the whole batch."""


class WholeStepper(Stepper):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        results = {self.signature.loss: view(self._loss), self.signature.applied: view(self._applied)}
        self._step = self.state.runner(self._forward, {}, results, self.signature.following)

    def _run(self, share: Batch, counts: list[float]) -> list[float]:
        self._step({**share, self.signature.rate: self._rate})
        return counts
