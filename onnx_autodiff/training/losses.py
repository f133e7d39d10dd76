"""The formula of each kind of loss, in single precision at least."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, full, scalar, shape_of, vector, widened
from onnx_autodiff.emit.tensor import END, Tensor, op
from onnx_autodiff.training.options import TrainingOptions
from onnx_autodiff.training.probabilities import activation_behind, log_of, softplus

_COSINE_EPSILON = 1e-8


def mse(y: Tensor, target: Tensor, options: TrainingOptions) -> Tensor:
    error = widened(y) - widened(target)
    return reduced(error * error, options.reduction)


def l1(y: Tensor, target: Tensor, options: TrainingOptions) -> Tensor:
    return reduced(op.Abs(widened(y) - widened(target)), options.reduction)


def huber(y: Tensor, target: Tensor, options: TrainingOptions) -> Tensor:
    error = widened(y) - widened(target)
    bounded = op.Clip(error, -1, 1)
    return reduced(bounded * (error - bounded / 2), options.reduction)


def bce(y: Tensor, target: Tensor, options: TrainingOptions) -> Tensor:
    target = widened(target)
    if activation_behind(y) is None:
        return reduced(softplus(widened(y)) - widened(y) * target, options.reduction)
    return -reduced(target * log_of(y) + (1 - target) * log_of(y, complement=True), options.reduction)


def kl(y: Tensor, target: Tensor, options: TrainingOptions) -> Tensor:
    target = widened(target)
    possible = target > 0
    ratios = op.Where(possible, op.Log(op.Where(possible, target, 1)) - _log_probabilities(y, options), 0)
    return reduced(op.ReduceSum(target * ratios, [options.class_axis]), options.reduction)


def cosine(y: Tensor, target: Tensor, options: TrainingOptions) -> Tensor:
    def dot(a: Tensor, b: Tensor) -> Tensor:
        return op.ReduceSum(widened(a) * widened(b), [options.class_axis])

    y_norm, target_norm = (op.Sqrt(op.Max(dot(x, x), _COSINE_EPSILON**2)) for x in (y, target))
    return reduced(1 - dot(y, target) / y_norm / target_norm, options.reduction)


def cross_entropy(y: Tensor, labels: Tensor, options: TrainingOptions) -> Tensor:
    axis, smoothing = options.class_axis, options.label_smoothing
    log_probabilities, labels = _log_probabilities(y, options), op.Unsqueeze(labels, [axis])
    counts = ~op.Equal(labels, options.ignore_index)
    # A negative label would count from the end. Past the end, the runtime reports it.
    classes = op.Where(counts, op.Where(labels < 0, scalar(dim(y, axis)), labels), 0)
    scores = op.GatherElements(log_probabilities, classes, axis=axis)
    if smoothing:
        scores = scores * (1 - smoothing) + op.ReduceMean(log_probabilities, [axis]) * smoothing
    total = -op.ReduceSum(op.Where(counts, scores, 0), keepdims=0)
    if options.reduction == "sum":
        return total
    return total / op.Max(op.ReduceSum(counts.cast(total.dtype), keepdims=0), 1)


def causal_lm(y: Tensor, tokens: Tensor, options: TrainingOptions) -> Tensor:
    """Each position predicts the next token. The tokens are shifted, since the logits are far larger."""
    nothing = full(vector(shape_of(tokens, 0, -1), 1), options.ignore_index, ir.DataType.INT64)
    return cross_entropy(y, op.Concat(op.Slice(tokens, [1], [END], [-1]), nothing, axis=-1), options)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return (op.ReduceSum if reduction == "sum" else op.ReduceMean)(widened(losses), keepdims=0)


def _log_probabilities(y: Tensor, options: TrainingOptions) -> Tensor:
    return op.LogSoftmax(widened(y) if activation_behind(y) is None else log_of(y), axis=options.class_axis)


FORMULAS: dict[str, Callable[[Tensor, Tensor, TrainingOptions], Tensor]] = {
    "mse": mse,
    "l1": l1,
    "huber": huber,
    "cross-entropy": cross_entropy,
    "causal-lm": causal_lm,
    "bce": bce,
    "kl": kl,
    "cosine": cosine,
}
TAKING_LABELS = ("cross-entropy", "causal-lm")
TAKING_LOGITS = (*TAKING_LABELS, "bce", "kl")
ALONG_AN_AXIS = (*TAKING_LABELS, "kl", "cosine")
