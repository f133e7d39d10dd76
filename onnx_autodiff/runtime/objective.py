"""What the loss asks of its targets, and how the losses of several batches make up that of them all."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_autodiff.engine.diagnosis import some
from onnx_autodiff.errors import AutodiffWarning, UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.training.losses import FORMULAS, TAKING_LABELS
from onnx_autodiff.training.options import REDUCTIONS


@dataclass(frozen=True)
class Labels:
    """An input of labels. `output` holds the scores of their classes."""

    output: str
    is_shifted: bool


class Objective:
    """A mean over labels divides by those that count, and any other mean by the examples.

    A term that the model or a loss model computes is opaque: it may divide by anything.
    """

    def __init__(self, record: manifest.Transform, inputs: Mapping[str, np.dtype[Any]]) -> None:
        options = record.options
        self._ignored, self._axis, self._reduction = (options[k] for k in ("ignore_index", "class_axis", "reduction"))
        self._classes: dict[str, int] = {}
        self._probabilities: list[str] = []
        self._other_reductions: set[str] = set()
        self._shifts: set[tuple[str, bool]] = set()
        self._opaque: list[str] = []
        self.labels: dict[str, Labels] = {}
        self.targets: set[str] = set()
        targets = [port for port in record.inputs if port.role is Role.TARGET]
        for term in options["loss"]:
            output, _, kind = term.rpartition("*")[0].rpartition("=")
            takes_labels = kind in TAKING_LABELS
            own = [t.name for t in targets if t.value == output and (inputs[t.name].kind == "i") == takes_labels]
            if takes_labels:
                self.labels[own[0]] = Labels(output, kind == "causal-lm")
                self._shifts.add((own[0], kind == "causal-lm"))
            else:
                self._other_reductions.add(kind if kind in REDUCTIONS else self._reduction)
            if kind in FORMULAS:
                self.targets.add(own[0])
            else:
                self._opaque.append(output)
            if kind == "bce":
                self._probabilities.append(own[0])

    def check(self, data: Batch, subject: str, scores_for: Callable[[list[str]], list[Array]]) -> None:
        """Declared shapes can be absent or false, so `scores_for` runs the model to count the classes."""
        for name in self._probabilities:
            if (low := data[name].min()) < 0 or (high := data[name].max()) > 1:
                raise UsageError(f"'{name}' in {subject} holds {low if low < 0 else high}, but bce takes 0 to 1.")
        for name, labels in self.labels.items():
            counts = data[name] != self._ignored
            low, high = (int(extreme(data[name], where=counts, initial=0)) for extreme in (np.min, np.max))
            if low < 0 or high >= self._classes.get(name, 0):
                (scores,) = scores_for([labels.output])
                self._classes[name] = scores.shape[self._axis]
            if low < 0 or high >= self._classes[name]:
                raise UsageError(
                    f"'{name}' in {subject} holds the label {low or high}, but '{labels.output}' has "
                    f"{self._classes[name]:,} classes. Count from 0, and use {self._ignored} for no label."
                )

    def unlabelled(self, batch: Batch, but: str | None = None) -> Batch:
        """With every label ignored, which makes its term zero."""
        return {**batch, **{name: np.full_like(batch[name], self._ignored) for name in self.labels if name != but}}

    def counts(self, batch: Batch, examples: int) -> list[int]:
        """The examples, then the labels that count in each input."""
        counted = (batch[name][..., 1:] if labels.is_shifted else batch[name] for name, labels in self.labels.items())
        return [examples, *(int(np.count_nonzero(array != self._ignored)) for array in counted)]

    def weight(self, counts: list[int]) -> int:
        """Of a batch's loss in an average over batches."""
        if self._other_reductions | ({self._reduction} if self.labels else set()) == {"sum"}:
            return 1
        return counts[0] if self._other_reductions else sum(counts[1:])

    def check_is_divisible(self) -> None:
        if len(self._other_reductions) > 1 or len(self._shifts) > len(self.labels):
            raise UsageError(
                "the terms of this loss divide by different counts, so ranks cannot share a batch. "
                "Make them all means or all sums, or train in one process."
            )
        if self._opaque:
            (reduction,) = self._other_reductions
            condition = f"the loss on {some(self._opaque)} is a {reduction} over examples"
            warnings.warn(f"the ranks agree with one process only if {condition}.", AutodiffWarning, stacklevel=2)

    def parts(self, share: Batch, own: list[int], whole: list[int]) -> list[tuple[float, Batch]]:
        """Batches whose losses, times these factors, add up to this share's part of the whole batch's loss.

        One is enough unless the terms need different factors. Then each input of labels is run alone.
        """
        fractions = [mine / max(total, 1) for mine, total in zip(own, whole)]
        factors = {name: 1.0 if self._reduction == "sum" else f for name, f in zip(self.labels, fractions[1:])}
        others = [1.0 if reduction == "sum" else fractions[0] for reduction in self._other_reductions]
        if len(distinct := {*factors.values(), *others}) == 1:
            return [(distinct.pop(), share)]
        # Each of those runs holds the terms without labels too, which one more run puts right.
        corrections = [(factor - sum(factors.values()), self.unlabelled(share)) for factor in others]
        return [*((factor, self.unlabelled(share, but=name)) for name, factor in factors.items()), *corrections]
