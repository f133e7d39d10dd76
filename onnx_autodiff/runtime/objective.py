"""What the loss asks of its targets, and how the losses of several batches make up that of them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.manifest import Scaling
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.training.losses import TAKING_LABELS


@dataclass(frozen=True)
class Term:
    """`output` is the value that it is computed from."""

    output: str
    kind: str
    found: manifest.Term
    scaling: Scaling

    @property
    def labels(self) -> str | None:
        return self.found.target if self.kind in TAKING_LABELS else None

    @property
    def padding(self) -> manifest.Padding | None:
        """If it takes elements out of the mean, and not only classes out of each."""
        return self.found.padding if self.found.padding and len(self.found.padding.axes) > 1 else None

    @property
    def divisor(self) -> Hashable:
        """Terms for which this is equal always have equal shares of their whole batch's count."""
        mask = self.padding and (self.padding.mask, self.padding.is_inverted, len(self.padding.axes))
        return self.scaling if self.scaling is not Scaling.MEAN else (self.labels, self.kind == "causal-lm", mask)

    def real(self, batch: Batch) -> Array:
        """False at padded positions. It broadcasts to the target, if there is one."""
        if (padding := self.padding) is None:
            return np.array(True)
        is_token = np.asarray((batch[padding.mask] == 0) == padding.is_inverted)
        if self.found.target is None:
            return is_token if len(padding.axes) == 2 else is_token[:, None] & is_token[..., None]
        shape, real = batch[self.found.target].shape, np.array(True)
        lacking = self.found.class_axis % (len(shape) + 1) if self.labels else len(shape)
        examples, *others = (axis - (lacking < axis) for axis in padding.axes)
        for positions in others:
            part = is_token if examples == positions else is_token[:, -shape[positions] :]
            sizes = [size if axis in (examples, positions) else 1 for axis, size in enumerate(shape)]
            if part.size != math.prod(sizes):
                raise UsageError(f"'{padding.mask}' has shape {list(part.shape)}, but the target has {list(shape)}.")
            real = real & (part.T if positions < examples or padding.is_time_first else part).reshape(sizes)
        return real


class Objective:
    """A mean divides by what counts: labels that are not ignored, positions that are not padded, or else examples."""

    def __init__(self, record: manifest.Transform, scalings: Sequence[Scaling]) -> None:
        texts = map(manifest.split_term, record.options["loss"])
        self.terms = [Term(*text[:2], found, scaling) for text, found, scaling in zip(texts, record.terms, scalings)]
        self._ignored = record.options["ignore_index"]
        self.labels = dict.fromkeys(term.labels for term in self.terms if term.labels)
        self._classes: dict[str, int] = {}

    def as_labels(self, name: str, array: Array, rank: int | None, subject: str) -> Array:
        """One-hot rows become the labels that they stand for, and a row of zeros no label. Other arrays stay."""
        axis = next((term.found.class_axis for term in self.terms if term.labels == name), None)
        if axis is None or rank != array.ndim - 1 or array.shape[axis] == 1 or array.dtype.kind not in "biuf":
            return array
        if not ((array == 0) | (array == 1)).all() or (array.sum(axis) > 1).any():
            raise UsageError(
                f"'{name}' in {subject} has shape {list(array.shape)}, and is neither labels nor one-hot rows. "
                "For probabilities, train with --loss kl, or with bce if several classes may hold at once."
            )
        return np.asarray(np.where(array.any(axis), array.argmax(axis), self._ignored))

    def check(self, data: Batch, subject: str, scores_for: Callable[[list[str]], list[Array]]) -> None:
        """Declared shapes can be absent or false, so `scores_for` runs the model to count the classes."""
        for term in self.terms:
            if (name := term.found.target) is None or not (term.labels or term.kind == "bce"):
                continue
            counts = term.real(data) & (data[name] != self._ignored if term.labels else True)
            low, high = (extreme(data[name], where=counts, initial=0) for extreme in (np.min, np.max))
            if not term.labels and not (low >= 0 and high <= 1):
                raise UsageError(f"'{name}' in {subject} holds {high if low >= 0 else low}, but bce takes 0 to 1.")
            if term.labels and (low < 0 or high >= self._classes.get(name, 0)):
                (scores,) = scores_for([term.output])
                self._classes[name] = classes = scores.shape[term.found.class_axis]
                if low < 0 or high >= classes:
                    raise UsageError(
                        f"'{name}' in {subject} holds the label {int(low or high)}, but '{term.output}' has "
                        f"{classes:,} classes. Count from 0, and use {self._ignored} for no label."
                    )

    def unlabelled(self, batch: Batch, but: str | None = None) -> Batch:
        """With every label ignored, which makes its term zero."""
        return {**batch, **{name: np.full_like(batch[name], self._ignored) for name in self.labels if name != but}}

    def counts(self, batch: Batch, examples: int) -> list[int]:
        """The examples, then what each term counts."""
        return [examples, *(self._count(term, batch, examples) for term in self.terms)]

    def weights(self, counts: list[int]) -> list[int]:
        """Of each term's value in an average over batches."""
        return [1 if term.scaling is Scaling.SUM else count for term, count in zip(self.terms, counts[1:])]

    def weight(self, counts: list[int]) -> int:
        """The same for the whole loss. That is exact only if the terms have one divisor."""
        if not any(counts[1:]):
            return 0
        return self.weights(counts)[0] if len({term.divisor for term in self.terms}) == 1 else counts[0]

    def check_is_divisible(self) -> None:
        if unknown := [term.output for term in self.terms if term.scaling is Scaling.UNKNOWN]:
            raise UsageError(
                f"the loss on {list_names(unknown)} is not shown to be a sum or a mean over examples, so ranks "
                "cannot share a batch. Train in one process, or on the model's outputs with a loss such as "
                "cross-entropy."
            )
        for labels in (None, *self.labels):
            together = [term for term in self.terms if term.labels == labels]
            if len({term.divisor for term in together}) > 1:
                raise UsageError(
                    f"the terms on {list_names(term.output for term in together)} divide by different counts, so ranks "
                    "cannot share a batch. Make them all means or all sums, or train in one process."
                )

    def parts(self, share: Batch, own: list[int], whole: list[int]) -> list[tuple[float, Batch]]:
        """Batches whose losses, times these factors, add up to this share's part of the whole batch's loss.

        One is enough unless the terms need different factors. Then each input of labels is run alone.
        """
        factors = {
            term.labels: 1.0 if term.scaling is Scaling.SUM else mine / max(total, 1)
            for term, mine, total in zip(self.terms, own[1:], whole[1:])
        }
        if len(distinct := set(factors.values())) == 1:
            return [(distinct.pop(), share)]
        runs = [(factors[name], self.unlabelled(share, but=name)) for name in self.labels]
        # Each of those runs holds the terms without labels too, which one more run puts right.
        surplus = sum(factor for factor, _ in runs)
        return [*runs, (factors[None] - surplus, self.unlabelled(share))] if None in factors else runs

    def _count(self, term: Term, batch: Batch, examples: int) -> int:
        if term.labels is None:
            return examples if term.padding is None else int(np.count_nonzero(term.real(batch)))
        real = np.broadcast_to(term.real(batch), batch[term.labels].shape)
        counts = real & (batch[term.labels] != self._ignored)
        return int(np.count_nonzero(counts[..., 1:] & real[..., :-1] if term.kind == "causal-lm" else counts))
