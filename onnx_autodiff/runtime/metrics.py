"""What is measured beside the loss. Each metric tallies batch by batch, and sums up at the end."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.objective import Objective, Term
from onnx_autodiff.training.kinds import CONTRASTIVE, TAKING_CHANCES

LOSS, PERPLEXITY = "loss", "perplexity"
_LOWER_IS_BETTER = (LOSS, "mean_error", PERPLEXITY)
_RANKS = (1, 10)
_QUERIES_AT_ONCE = 512

Metrics = dict[str, float]


@dataclass(frozen=True)
class Measure:
    """`tally` takes the output in float64. Tallies of the same size add up, unless they `are_rows`."""

    names: tuple[str, ...]
    tally: Callable[[Array, Batch, Term, Objective], Array]
    summary: Callable[[Array], tuple[float, ...]]
    are_rows: bool = False

    def combined(self, tallies: list[Array]) -> Array:
        if self.are_rows:
            return np.concatenate(tallies)
        total = np.zeros((len(tallies[0]), max(tally.shape[1] for tally in tallies)))
        for tally in tallies:  # The classes may be positions, of which each batch has its own number.
            total[:, : tally.shape[1]] += tally
        return total


def measure_for(term: Term) -> Measure | None:
    if term.found.target is None:
        return None
    if term.kind in ("cross-entropy", "focal", "dice"):
        return Measure(("accuracy", "f1"), _classes, _accuracy_and_f1)
    if term.kind in TAKING_CHANCES:
        return Measure(("accuracy", "f1"), _decisions, _agreement_and_f1)
    if term.kind in ("mse", "l1", "huber"):
        return Measure(("mean_error",), _errors, lambda tally: (_ratio(tally[0, 0], tally[1, 0]),))
    if term.kind == CONTRASTIVE:
        return Measure(tuple(f"recall_at_{rank}" for rank in _RANKS), _embeddings, _recalls, are_rows=True)
    return None


def merit(metrics: Mapping[str, float], name: str) -> tuple[float, float]:
    """Higher is better. The loss decides between equals."""
    first, second = (-metrics[key] if key.endswith(_LOWER_IS_BETTER) else metrics[key] for key in (name, LOSS))
    return (-math.inf, -math.inf) if math.isnan(first) or math.isnan(second) else (first, second)


def _classes(y: Array, batch: Batch, term: Term, objective: Objective) -> Array:
    """For each class: how often it was rightly predicted, was predicted, and was the label."""
    axis, counts, padding = term.found.class_axis, objective.counted(term, batch), term.found.padding
    if padding and padding.masks_classes:
        is_token = ((batch[padding.mask] == 0) == padding.is_inverted)[:, -y.shape[axis] :]
        ends = (padding.axes[0], axis)
        real = np.expand_dims(is_token, tuple(range(1, y.ndim - 1)))
        y = np.where(np.moveaxis(real, (0, -1), ends), y, -np.inf)
    predicted, labels = y.argmax(axis)[counts], batch[str(term.found.target)][counts]
    return np.array([np.bincount(x, minlength=y.shape[axis]) for x in (labels[predicted == labels], predicted, labels)])


def _accuracy_and_f1(tally: Array) -> tuple[float, float]:
    """F1 is the mean over the classes that were predicted or were a label."""
    hits, predicted, actual = tally[:3, tally[1] + tally[2] > 0]
    return _ratio(hits.sum(), actual.sum()), _ratio((2 * hits / (predicted + actual)).sum(), len(hits))


def _decisions(y: Array, batch: Batch, term: Term, objective: Objective) -> Array:
    """The same three over all elements together, and the number of elements."""
    threshold = {Scores.LOGITS: 0, Scores.LOG_PROBABILITIES: math.log(0.5)}.get(term.found.scores or Scores.LOGITS, 0.5)
    counts = objective.counted(term, batch)
    predicted, actual = y[counts] > threshold, batch[str(term.found.target)][counts] > 0.5
    return np.array([[np.sum(predicted & actual)], [predicted.sum()], [actual.sum()], [len(actual)]])


def _agreement_and_f1(tally: Array) -> tuple[float, float]:
    hits, predicted, actual, elements = tally[:, 0]
    return 1 - _ratio(predicted + actual - 2 * hits, elements), _ratio(2 * hits, predicted + actual)


def _errors(y: Array, batch: Batch, term: Term, objective: Objective) -> Array:
    counts = objective.counted(term, batch)
    return np.array([[np.abs(y[counts] - batch[str(term.found.target)][counts]).sum()], [counts.sum()]])


def _embeddings(y: Array, batch: Batch, term: Term, objective: Objective) -> Array:
    """Each row of length 1, then its example's group, then its place in that example."""
    groups, vectors = batch[str(term.found.target)], np.moveaxis(y, term.found.class_axis, -1)
    if (padding := term.padding) is not None:
        is_token = (batch[padding.mask] == 0) == padding.is_inverted
        vectors = np.where(is_token[:, -vectors.shape[1] :, None], vectors, 0)
    vectors = vectors.sum(tuple(range(1, vectors.ndim - 1)))
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    example, role = np.divmod(np.arange(len(vectors)), len(vectors) // len(groups))
    return np.column_stack([vectors, groups[example], role])


def _recalls(rows: Array) -> tuple[float, ...]:
    """Each anchor searches all positives and negatives. Any positive of its group is a hit, and a tie is a miss."""
    anchors, candidates = rows[rows[:, -1] == 0], rows[rows[:, -1] > 0]
    ahead = []
    for start in range(0, len(anchors), _QUERIES_AT_ONCE):
        queries = anchors[start : start + _QUERIES_AT_ONCE]
        scores = queries[:, :-2] @ candidates[:, :-2].T
        is_right = (queries[:, -2:-1] == candidates[:, -2]) & (candidates[:, -1] == 1)
        best = scores.max(1, where=is_right, initial=-np.inf, keepdims=True)
        ahead.append((~(scores < best) & ~is_right).sum(1))
    return tuple(float(np.mean(np.concatenate(ahead) < rank)) for rank in _RANKS)


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
