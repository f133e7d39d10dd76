"""The formula of each kind of loss, in single precision at least. Each gives the losses before they are reduced."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx_autodiff.emit.arrays import along, arange, dim, expand, full, reshape_like, scalar, shape_of, vector, widened
from onnx_autodiff.emit.tensor import END, Tensor, constant, op
from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.options.losses import LossOptions
from onnx_autodiff.prepare.logarithms import Logarithms, bounded_log, softplus
from onnx_autodiff.training.padding import rank_of_output

_COSINE_EPSILON = 1e-8
_DICE_EPSILON = 1e-5
_TINY = 1e-30
RULED_OUT = -1e30  # As a logit. It is finite, so that a product with 0 is 0.


@dataclass(frozen=True)
class Prediction:
    """`classes` says which of them are no padding, if they are positions. `counts` says which elements count."""

    y: Tensor
    scores: Scores | None
    class_axis: int
    classes: Tensor | None = None
    counts: Tensor | None = None
    examples_axis: int = 0

    def log_chances(self) -> tuple[Tensor, Tensor]:
        """The logarithms of each element's probability, and of its complement."""
        if self.scores is Scores.LOGITS:
            return -softplus(-widened(self.y)), -softplus(widened(self.y))
        if self.scores is Scores.LOG_PROBABILITIES:
            return widened(self.y), bounded_log(1 - op.Exp(widened(self.y)))
        logarithms = Logarithms()
        return logarithms(self.y), logarithms(self.y, complement=True)

    def log_probabilities(self, temperature: float = 1) -> Tensor:
        """Of the classes."""
        logits = Logarithms()(self.y) if self.scores is Scores.PROBABILITIES else widened(self.y)
        if self.scores is Scores.SIGMOIDS:
            yes, no = self.log_chances()
            logits = yes - no
        return op.LogSoftmax(self.without_padding(logits / temperature, RULED_OUT), axis=self.class_axis)

    def each_class(self, numbers: Tensor) -> Tensor:
        """A vector, laid along the class axis."""
        return numbers if self.class_axis == -1 else along(numbers, self.class_axis, self.y)

    def class_weights(self, options: LossOptions) -> Tensor | None:
        given = options["class_weights"]
        return None if given is None else constant(given, widened(self.y).dtype)

    def without_padding(self, x: Tensor, fill: float) -> Tensor:
        return x if self.classes is None else op.Where(self.classes, x, fill)

    def mean_over_classes(self, x: Tensor) -> Tensor:
        mean = op.ReduceMean(self.without_padding(x, 0), [self.class_axis])
        return mean if self.classes is None else mean / op.ReduceMean(self.classes.cast(x.dtype), [self.class_axis])


def mse(p: Prediction, target: Tensor, options: LossOptions) -> Tensor:
    error = widened(p.y) - target
    return error * error


def l1(p: Prediction, target: Tensor, options: LossOptions) -> Tensor:
    return op.Abs(widened(p.y) - target)


def huber(p: Prediction, target: Tensor, options: LossOptions) -> Tensor:
    error = widened(p.y) - target
    bounded = op.Clip(error, -1, 1)
    return bounded * (error - bounded / 2)


def bce(p: Prediction, target: Tensor, options: LossOptions) -> Tensor:
    """A class's weight is that of its positive examples."""
    weights = p.class_weights(options)
    if p.scores is Scores.LOGITS and weights is None:
        return softplus(widened(p.y)) - widened(p.y) * target
    yes, no = p.log_chances()
    return -(target * (yes if weights is None else yes * p.each_class(weights)) + (1 - target) * no)


def binary_focal(p: Prediction, target: Tensor, options: LossOptions) -> Tensor:
    yes, no = p.log_chances()
    return _discount(target * op.Exp(no) + (1 - target) * op.Exp(yes), options) * bce(p, target, options)


def focal(p: Prediction, labels: Tensor, options: LossOptions) -> Tensor:
    scores = _at_labels(p, p.log_probabilities(), labels)
    losses = -_discount(1 - op.Exp(scores), options) * scores
    return losses if (weights := p.class_weights(options)) is None else losses * op.Gather(weights, labels)


def _discount(miss: Tensor, options: LossOptions) -> Tensor:
    """The floor keeps the slope finite where a prediction is perfect, and gamma is below 1."""
    return op.Pow(op.Max(miss, _TINY), constant(options["focal_gamma"], miss.dtype))


def dice(p: Prediction, labels: Tensor, options: LossOptions) -> Tensor:
    """For each example and class."""
    chances = op.Exp(p.log_probabilities())
    is_class = labels == p.each_class(arange(dim(p.y, p.class_axis)))
    losses = _one_minus_overlap(p, chances, is_class.cast(chances.dtype), [p.examples_axis, p.class_axis])
    return losses if (weights := p.class_weights(options)) is None else losses * p.each_class(weights)


def binary_dice(p: Prediction, target: Tensor, options: LossOptions) -> Tensor:
    """For each example."""
    return _one_minus_overlap(p, op.Exp(p.log_chances()[0]), target, [p.examples_axis])


def _one_minus_overlap(p: Prediction, chances: Tensor, truths: Tensor, kept: list[int]) -> Tensor:
    rank = rank_of_output(p.y.value) or 0
    positions = [axis for axis in range(rank) if axis not in kept and axis - rank not in kept]

    def total(x: Tensor) -> Tensor:
        x = x if p.counts is None else op.Where(p.counts, x, 0)
        return op.ReduceSum(x, positions) if positions else x

    return 1 - (2 * total(chances * truths) + _DICE_EPSILON) / (total(chances + truths) + _DICE_EPSILON)


def kl(p: Prediction, target: Tensor, options: LossOptions) -> Tensor:
    """A class that the target rules out adds nothing, even where the model rules it out too."""
    is_possible, temperature = target > 0, options["temperature"] or 1
    floor = op.Where(is_possible, -math.inf, constant(0, target.dtype))
    ratios = op.Log(op.Where(is_possible, target, 1)) - op.Max(p.log_probabilities(temperature), floor)
    return op.ReduceSum(target * ratios, [p.class_axis]) * temperature**2


def cosine(p: Prediction, target: Tensor, options: LossOptions) -> Tensor:
    def dot(a: Tensor, b: Tensor) -> Tensor:
        return op.ReduceSum(a * b, [p.class_axis])

    y = p.without_padding(widened(p.y), 0)
    y_norm, target_norm = (op.Sqrt(op.Max(dot(x, x), _COSINE_EPSILON**2)) for x in (y, target))
    return 1 - dot(y, target) / y_norm / target_norm


def cross_entropy(p: Prediction, labels: Tensor, options: LossOptions) -> Tensor:
    """`labels` has the class axis, of size 1."""
    smoothing, log_probabilities = options["label_smoothing"], p.log_probabilities()
    if (weights := p.class_weights(options)) is not None:
        log_probabilities = log_probabilities * p.each_class(weights)
    scores = _at_labels(p, log_probabilities, labels)
    if smoothing:
        scores = scores * (1 - smoothing) + p.mean_over_classes(log_probabilities) * smoothing
    return -scores


def _at_labels(p: Prediction, x: Tensor, labels: Tensor) -> Tensor:
    """A negative label would count from the end. Past the end, the runtime reports it."""
    return op.GatherElements(x, op.Where(labels < 0, scalar(dim(p.y, p.class_axis)), labels), axis=p.class_axis)


def following(x: Tensor, last: float) -> Tensor:
    """At each position, what the next one holds. The tokens are shifted, since the logits are far larger."""
    end = full(vector(shape_of(x, 0, -2), 1, 1), last, x.dtype)
    return reshape_like(op.Concat(op.Slice(x, [1], [END], [-2]), end, axis=-2), x)


def reduced(losses: Tensor, reduction: str, counts: Tensor | None = None, shares: Tensor | None = None) -> Tensor:
    """Only where `counts`, which broadcasts to the losses, is true. The mean of nothing is 0.

    A mean divides by the sum of `shares`, if the losses have any.
    """
    if counts is None:
        return (op.ReduceSum if reduction == "sum" else op.ReduceMean)(widened(losses), keepdims=0)
    total = op.ReduceSum(op.Where(counts, widened(losses), 0), keepdims=0)
    if reduction == "sum":
        return total
    if shares is not None:
        return total / op.Max(op.ReduceSum(op.Where(counts, shares, 0), keepdims=0), _TINY)
    return total / op.Max(op.ReduceSum(expand(counts.cast(total.dtype), losses), keepdims=0), 1)
