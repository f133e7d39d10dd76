"""The losses and batch normalization in training mode, from their definitions, in float64."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx_autodiff.graph.manifest import Padding, Scores, Term
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.losses import LossOptions


def loss(kind: str, y: Array, target: Array, real: Array, term: Term, options: LossOptions) -> float:
    """`real` is shaped like `y`, and is false at padded positions. Labels have the class axis, of size 1."""
    axis, warmth = term.class_axis, (options["temperature"] or 1) if kind == "kl" else 1
    weights = np.asarray(options["class_weights"] or 1.0)
    if kind in _WHOLE_EXAMPLES:
        axes = (term.examples_axis, axis)[: 1 + (kind != "binary-dice")]
        y, real = (np.moveaxis(x, axes, (0, -1)[: len(axes)]) for x in (y, real))
        target = target if kind in ("ctc", "contrastive") else np.moveaxis(target, axes, (0, -1)[: len(axes)])
        return _reduced(_WHOLE_EXAMPLES[kind](y, target, real, term.scores, options), options["reduction"])
    if kind == "causal-lm":
        kind = "cross-entropy"
        y, target, real = y[..., :-1, :], target[..., 1:, :], real[..., :-1, :] & real[..., 1:, :]
    if kind in ("cross-entropy", "focal", "kl", "cosine"):
        rows = np.moveaxis(real, axis, -1).any(-1)
        y, target, real = (np.moveaxis(x, axis, -1)[rows] for x in (y, target, real))
        target = np.where(real, target, 0) if kind in ("kl", "cosine") else target
        y = y if kind == "cosine" else _log_probabilities(y, term.scores, real, warmth)
    else:
        if weights.ndim and kind in ("bce", "binary-focal"):
            weights = np.moveaxis(np.broadcast_to(weights, np.moveaxis(y, axis, -1).shape), -1, axis)[real]
        y, target = y[real], target[real]
    match kind:
        case "sum" | "mean":
            return _reduced(y, kind)
        case "mse":
            each = (y - target) ** 2
        case "l1":
            each = abs(y - target)
        case "huber":
            each = np.where(abs(y - target) < 1, (y - target) ** 2 / 2, abs(y - target) - 0.5)
        case "bce" | "binary-focal":
            yes, no = _log_chances(y, term.scores)
            each = -(weights * target * yes + (1 - target) * no)
            hit = target * np.exp(yes) + (1 - target) * np.exp(no)
            each = each if kind == "bce" else each * abs(1 - hit) ** options["focal_gamma"]
        case "cosine":
            y = np.where(real, y, 0)
            lengths = [np.maximum(np.linalg.norm(x, axis=-1), 1e-8) for x in (y, target)]
            each = 1 - (y * target).sum(-1) / lengths[0] / lengths[1]
        case "kl":
            each = np.where(target > 0, target * (np.log(target) - y), 0).sum(-1) * warmth**2
        case _:
            counted = target[:, 0] != options["ignore_index"]
            y, labels, smoothing = y[counted], target[counted, 0], options["label_smoothing"]
            own, shares = y[np.arange(len(y)), labels], np.broadcast_to(weights, y.shape[-1:])[labels]
            each = -shares * own
            if kind == "focal":
                each = each * (-np.expm1(own)) ** options["focal_gamma"]
            elif smoothing:
                each = (1 - smoothing) * each - smoothing * (weights * y).mean(-1, where=real[counted])
            return float(each.sum() / (1 if options["reduction"] == "sum" else shares.sum() or 1))
    return _reduced(each, options["reduction"])


def taught(kind: str, lesson: Array, term: Term, options: LossOptions) -> Array:
    """The target that a teacher's output stands for."""
    assert term.lesson is not None
    if kind != "kl":
        return np.exp(_log_chances(lesson, term.lesson.scores)[0]) if kind.startswith(("bce", "binary")) else lesson
    last, warmth = np.moveaxis(lesson, term.class_axis, -1), options["temperature"] or 1
    return np.moveaxis(np.exp(_log_probabilities(last, term.lesson.scores, np.True_, warmth)), -1, term.class_axis)


def _dice(y: Array, labels: Array, real: Array, scores: Scores | None, options: LossOptions) -> Array:
    counts, classes = real & (labels != options["ignore_index"]), np.arange(y.shape[-1])
    chances = np.exp(_log_probabilities(y, scores, np.True_))
    by_class = [_overlap_missed(chances[..., c], labels[..., 0] == c, counts[..., c]) for c in classes]
    return np.asarray(np.stack(by_class, -1) * np.asarray(options["class_weights"] or 1.0))


def _binary_dice(y: Array, truths: Array, real: Array, scores: Scores | None, options: LossOptions) -> Array:
    return _overlap_missed(np.exp(_log_chances(y, scores)[0]), truths, real)


def _overlap_missed(chances: Array, truths: Array, counts: Array) -> Array:
    pairs = ((p[kept], t[kept]) for p, t, kept in zip(chances[:, None], truths[:, None], counts[:, None]))
    return np.array([1 - (2 * (p * t).sum() + 1e-5) / (p.sum() + t.sum() + 1e-5) for p, t in pairs])


def _ctc(y: Array, transcripts: Array, real: Array, scores: Scores | None, options: LossOptions) -> Array:
    """As Graves has it, with a blank before, between and after the labels."""
    losses = []
    for frames, transcript, kept in zip(_log_probabilities(y, scores, np.True_), transcripts, real):
        labels = transcript[transcript != options["ignore_index"]]
        states = np.full(2 * len(labels) + 1, options["blank"])
        states[1::2] = labels
        gap = np.subtract.outer(*[np.arange(len(states))] * 2)
        follows = (gap == 0) | (gap == 1) | ((gap == 2) & np.not_equal.outer(states, states))
        alpha = np.where(np.arange(len(states)) == 0, 0, -np.inf)
        for frame in frames[kept[:, 0]]:
            alpha = np.logaddexp.reduce(np.where(follows, alpha, -np.inf), 1) + frame[states]
        losses.append(-np.logaddexp.reduce(alpha[-2:]) / (max(len(labels), 1) if options["reduction"] == "mean" else 1))
    return np.array(losses)


def _contrastive(y: Array, groups: Array, real: Array, scores: Scores | None, options: LossOptions) -> Array:
    means = np.stack([row.reshape(-1, y.shape[-1])[kept[..., 0].ravel()].mean(0) for row, kept in zip(y, real)])
    examples = (means / np.linalg.norm(means, axis=1, keepdims=True)).reshape(len(groups), -1, y.shape[-1])
    losses = []
    for (anchor, positive, *_), group in zip(examples, groups):
        rivals = np.vstack([positive, examples[groups != group, 1], *examples[:, 2:]])
        logits = rivals @ anchor / (options["temperature"] or 0.05)
        losses.append(np.logaddexp.reduce(logits) - logits[0])
    return np.array(losses)


_WHOLE_EXAMPLES = {"dice": _dice, "binary-dice": _binary_dice, "ctc": _ctc, "contrastive": _contrastive}


def _log_probabilities(y: Array, scores: Scores | None, real: Array | np.bool_, temperature: float = 1) -> Array:
    """Along the last axis."""
    yes, no = _log_chances(y, scores)
    logits = (yes - no if scores is Scores.SIGMOIDS else yes if scores is Scores.PROBABILITIES else y) / temperature
    return np.asarray(logits - np.logaddexp.reduce(np.where(real, logits, -np.inf), axis=-1, keepdims=True))


def real_elements(term: Term, inputs: Mapping[str, Array], shape: tuple[int, ...]) -> Array:
    if term.padding is not None:
        return _real_positions(inputs[term.padding.mask], term.padding, term.class_axis, shape)
    if term.lengths is None:
        return np.ones(shape, bool)
    places = np.indices(shape)
    time = places[3 - term.examples_axis - term.class_axis % 3]
    return np.asarray(time < inputs[term.lengths][places[term.examples_axis]])


def _real_positions(mask: Array, padding: Padding, class_axis: int, shape: tuple[int, ...]) -> Array:
    examples, *positions = padding.axes
    is_token, places = mask.astype(bool) != padding.is_inverted, np.indices(shape, sparse=True)
    if positions == [examples]:
        return np.broadcast_to(is_token.ravel("F" if padding.is_time_first else "C")[places[examples]], shape)
    real = np.ones(shape, bool)
    for axis in [*positions, *[class_axis] * padding.masks_classes]:
        real &= is_token[places[examples], places[axis] - shape[axis]]
    return real


def _log_chances(y: Array, scores: Scores | None) -> tuple[Array, Array]:
    if scores in (Scores.PROBABILITIES, Scores.SIGMOIDS):
        return np.log(y), np.log1p(-y)
    if scores is Scores.LOG_PROBABILITIES:
        return y, np.log(-np.expm1(y))
    return -np.logaddexp(0, -y), -np.logaddexp(0, y)


def _reduced(each: Array, reduction: str) -> float:
    return float(np.sum(each)) / (1 if reduction == "sum" else max(np.size(each), 1))


def batch_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, list[Array]]:
    """The output, and the mean and the unbiased variance that the running statistics move towards."""
    rows = np.moveaxis(x, 1, -1)
    flat = rows.reshape(-1, rows.shape[-1])
    y = (rows - flat.mean(0)) / np.sqrt(flat.var(0) + epsilon) * scale + bias
    return np.moveaxis(y, -1, 1), [flat.mean(0), flat.var(0, ddof=min(1, len(flat) - 1))]
