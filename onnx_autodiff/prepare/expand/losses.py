"""The loss operators."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, shape_of, vector, widened
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.prepare.expand.registry import expansion


@expansion("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(n: Call) -> list[Tensor]:
    log_probabilities = op.LogSoftmax(n.inputs[0], axis=1)
    return [_negative_log_likelihood(n, log_probabilities), log_probabilities]


@expansion("NegativeLogLikelihoodLoss")
def negative_log_likelihood(n: Call) -> Tensor:
    return _negative_log_likelihood(n, n.inputs[0])


def _negative_log_likelihood(n: Call, log_probabilities: Tensor) -> Tensor:
    labels, class_weights = n.inputs[1].cast(ir.DataType.INT64), n.optional(2)
    # The operator demands a label for each row, and GatherElements would not.
    labels = op.Reshape(labels, vector(dim(log_probabilities, 0), shape_of(log_probabilities, 2)), allowzero=1)
    counts = ~op.Equal(labels, n.int("ignore_index")) if n.has("ignore_index") else None
    if counts is not None:
        labels = op.Where(counts, labels, 0)
    losses = -op.Squeeze(op.GatherElements(log_probabilities, op.Unsqueeze(labels, [1]), axis=1), [1])
    weights = None if class_weights is None else op.Gather(class_weights, labels)
    if counts is not None:
        losses = op.Where(counts, losses, 0)  # An ignored row may hold -inf.
        weights = counts.cast(losses.dtype) if weights is None else op.Where(counts, weights, 0)
    if class_weights is not None and weights is not None:
        losses = losses * weights
    if n.string("reduction") == "none":
        return losses
    is_mean = n.string("reduction") == "mean"
    # Half precision holds neither a long sum nor its count.
    total = (op.ReduceMean if is_mean and weights is None else op.ReduceSum)(widened(losses), keepdims=0)
    if is_mean and weights is not None:
        total = total / op.ReduceSum(widened(weights), keepdims=0)
    return total.cast(losses.dtype)
