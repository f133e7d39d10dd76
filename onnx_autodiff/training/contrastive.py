"""The contrastive loss with in-batch negatives, which sentence-transformers calls MultipleNegativesRankingLoss."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import arange, as_matrix, count, dim, reshape, scalar, transpose, widened
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.options.losses import LossOptions
from onnx_autodiff.training.losses import RULED_OUT, Prediction
from onnx_autodiff.training.padding import rank_of_output

_TEMPERATURE = 0.05
_SHORTEST = 1e-12


def contrastive(p: Prediction, groups: Tensor, options: LossOptions) -> Tensor:
    """Each example is a run of rows: its anchor, its positive, and any negatives.

    The anchor must pick its positive from all positives and negatives, but for the other positives of its own group.
    """
    rows, examples = _embeddings(p), count(groups)
    by_role = transpose(reshape(rows, examples, dim(rows, 0) // examples, dim(rows, 1)), [1, 0, 2])
    anchors, candidates = as_matrix(by_role[:1]), as_matrix(by_role[1:])
    scores = anchors @ transpose(candidates, [1, 0]) / (options["temperature"] or _TEMPERATURE)

    own, column = op.Unsqueeze(arange(examples), [1]), arange(dim(candidates, 0))
    is_of_group = op.Unsqueeze(groups, [1]) == op.Gather(groups, column % scalar(examples))
    is_right_too = is_of_group & (column < scalar(examples)) & (column != own)
    return -op.GatherElements(op.LogSoftmax(op.Where(is_right_too, RULED_OUT, scores)), own, axis=1)


def _embeddings(p: Prediction) -> Tensor:
    """Of length 1. That makes the sum over the real positions as good as their mean."""
    y, rank = widened(p.y), rank_of_output(p.y.value) or 0
    if positions := [axis for axis in range(1, rank) if axis != p.class_axis % rank]:
        y = op.ReduceSum(y if p.counts is None else op.Where(p.counts, y, 0), positions, keepdims=0)
    return y / op.Sqrt(op.Max(op.ReduceSum(y * y, [1]), _SHORTEST**2))
