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
from onnx_autodiff.training.kinds import BY_EXAMPLE, CTC, TAKING_CHANCES, TAKING_LABELS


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
        if self.kind in BY_EXAMPLE and self.scaling is Scaling.MEAN:
            return None, False, None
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
        self._class_weights, self._blank = record.options.get("class_weights"), record.options.get("blank")
        is_plain = not (
            record.options["label_smoothing"] or self._class_weights or record.options["reduction"] == "sum"
        )
        weights = (manifest.split_term(text)[2] for text in record.options["loss"])
        # The terms that are a multiple of the mean log-likelihood of the next token, with that factor
        self.likelihoods = {
            index: weight
            for index, (term, weight) in enumerate(zip(self.terms, weights))
            if term.kind == "causal-lm" and weight and is_plain
        }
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
        """Where the graph does not show the number of classes, `scores_for` runs the model to count them."""
        for term in self.terms:
            if term.kind == CTC:
                self._check_transcripts(data, term, subject)
            if (name := term.found.target) is None or not (term.labels or term.kind in TAKING_CHANCES):
                continue
            counts = term.real(data) & (data[name] != self._ignored if term.labels else True)
            low, high = (extreme(data[name], where=counts, initial=0) for extreme in (np.min, np.max))
            if not term.labels and not (low >= 0 and high <= 1):
                raise UsageError(
                    f"'{name}' in {subject} holds {high if low >= 0 else low}, but {term.kind} takes 0 to 1."
                )
            if term.labels and (low < 0 or high >= self._classes.get(name, 0)):
                classes = term.found.classes or scores_for([term.output])[0].shape[term.found.class_axis]
                self._classes[name] = classes
                if low < 0 or high >= classes:
                    raise UsageError(
                        f"'{name}' in {subject} holds the label {int(low or high)}, but '{term.output}' has "
                        f"{classes:,} classes. Count from 0, and use {self._ignored} for no label."
                    )

    def _check_transcripts(self, data: Batch, term: Term, subject: str) -> None:
        name, lengths = str(term.found.target), term.found.lengths
        labels = data[name]
        is_label = labels != self._ignored
        if (is_label & ((labels == self._blank) | (labels < 0))).any() or (is_label[:, 1:] > is_label[:, :-1]).any():
            raise UsageError(
                f"'{name}' in {subject} holds the blank, {self._blank}, or a gap. "
                f"Give only labels, and pad them at the end with {self._ignored}."
            )
        needed = is_label.sum(1) + (is_label[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
        if lengths and len(short := np.flatnonzero(data[lengths] < needed)):
            raise UsageError(
                f"example {short[0]:,} of {subject} has {data[lengths][short[0]]} frames, and its transcript needs "
                f"{needed[short[0]]}. Leave it out, or check '{lengths}'."
            )

    def counted(self, term: Term, batch: Batch) -> Array:
        """Which elements of its target count."""
        target = batch[str(term.found.target)]
        real = np.broadcast_to(term.real(batch), target.shape)
        return real & (target != self._ignored) if term.labels else real

    def unlabelled(self, batch: Batch, but: str | None = None) -> Batch:
        """With every label ignored, which makes its term zero."""
        return {**batch, **{name: np.full_like(batch[name], self._ignored) for name in self.labels if name != but}}

    def counts(self, batch: Batch, examples: int) -> list[float]:
        """The examples, then what each term counts."""
        return [examples, *(self._count(term, batch, examples) for term in self.terms)]

    def weights(self, counts: list[float]) -> list[float]:
        """Of each term's value in an average over batches."""
        return [1 if term.scaling is Scaling.SUM else count for term, count in zip(self.terms, counts[1:])]

    def weight(self, counts: list[float]) -> float:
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

    def parts(self, share: Batch, own: list[float], whole: list[float]) -> list[tuple[float, Batch]]:
        """Batches whose losses, times these factors, add up to this share's part of the whole batch's loss.

        One is enough unless the terms need different factors. Then each input of labels is run alone.
        """
        factors = {
            term.labels: 1.0 if term.scaling is Scaling.SUM else mine / (total or 1)
            for term, mine, total in zip(self.terms, own[1:], whole[1:])
        }
        if len(distinct := set(factors.values())) == 1:
            return [(distinct.pop(), share)]
        runs = [(factors[name], self.unlabelled(share, but=name)) for name in self.labels]
        # Each of those runs holds the terms without labels too, which one more run puts right.
        surplus = sum(factor for factor, _ in runs)
        return [*runs, (factors[None] - surplus, self.unlabelled(share))] if None in factors else runs

    def _count(self, term: Term, batch: Batch, examples: int) -> float:
        if term.kind in BY_EXAMPLE or (term.labels is None and term.padding is None):
            return examples
        if term.labels is None:
            return int(np.count_nonzero(term.real(batch)))
        labels, counts = batch[term.labels], self.counted(term, batch)
        if term.kind == "causal-lm":
            labels, counts = (
                labels[..., 1:],
                counts[..., 1:] & np.broadcast_to(term.real(batch), labels.shape)[..., :-1],
            )
        if self._class_weights is None:
            return int(np.count_nonzero(counts))
        return float(np.take(self._class_weights, labels[counts]).sum())
