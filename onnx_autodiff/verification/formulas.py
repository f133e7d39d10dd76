"""The losses and batch normalization in training mode, from their definitions, in float64."""

from __future__ import annotations

import numpy as np

from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.training.options import TrainingOptions


def loss(kind: str, y: Array, target: Array, options: TrainingOptions, *, is_probability: bool) -> float:
    """`is_probability` says that `y` comes from a Softmax or a Sigmoid, and so holds no logits."""
    axis = options.class_axis
    if kind == "causal-lm":
        kind, y, target = "cross-entropy", y[..., :-1, :], target[..., 1:]
    if kind in ("cross-entropy", "kl"):
        logits = np.moveaxis(np.log(y) if is_probability else y, axis, -1)
        y = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    match kind:
        case "sum" | "mean":
            return _reduced(y, kind)
        case "mse":
            each = (y - target) ** 2
        case "l1":
            each = abs(y - target)
        case "huber":
            each = np.where(abs(y - target) < 1, (y - target) ** 2 / 2, abs(y - target) - 0.5)
        case "bce":
            yes, no = (np.log(y), np.log1p(-y)) if is_probability else (-np.logaddexp(0, -y), -np.logaddexp(0, y))
            each = -(target * yes + (1 - target) * no)
        case "cosine":
            lengths = [np.maximum(np.linalg.norm(x, axis=axis), 1e-8) for x in (y, target)]
            each = 1 - (y * target).sum(axis) / lengths[0] / lengths[1]
        case "kl":
            p = np.moveaxis(target, axis, -1)
            each = np.where(p > 0, p * (np.log(p) - y), 0).sum(-1)
        case _:
            counted = target != options.ignore_index
            rows, smoothing = y[counted], options.label_smoothing
            each = -(1 - smoothing) * rows[np.arange(len(rows)), target[counted]]
            each = each - smoothing * rows.mean(-1) if smoothing else each
    return _reduced(each, options.reduction)


def _reduced(each: Array, reduction: str) -> float:
    return float(np.sum(each)) / (1 if reduction == "sum" else max(np.size(each), 1))


def batch_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, list[Array]]:
    """The output, and the mean and the unbiased variance that the running statistics move towards."""
    rows = np.moveaxis(x, 1, -1)
    flat = rows.reshape(-1, rows.shape[-1])
    y = (rows - flat.mean(0)) / np.sqrt(flat.var(0) + epsilon) * scale + bias
    return np.moveaxis(y, -1, 1), [flat.mean(0), flat.var(0, ddof=min(1, len(flat) - 1))]
