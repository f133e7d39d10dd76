"""Connectionist temporal classification: the chance of a transcript, over all its alignments with the frames."""

from __future__ import annotations

import math

from onnx_autodiff.emit.arrays import dim, full, transpose, vector
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.options.losses import LossOptions
from onnx_autodiff.training.losses import RULED_OUT, Prediction


def ctc(p: Prediction, labels: Tensor, options: LossOptions) -> Tensor:
    """`labels` is [examples, length], and is padded at the end. A transcript that cannot be aligned has infinite loss.

    After each frame, `on_label[j]` and `on_blank[j]` are the log-chances of having read j labels, and of ending so.
    """
    assert p.counts is not None
    classes, blank = p.class_axis % 3, options["blank"]
    order = [3 - classes - p.examples_axis, p.examples_axis, classes]
    frames, is_real = transpose(p.log_probabilities(), order), transpose(p.counts, order)
    is_label = labels != options["ignore_index"]
    lengths = op.ReduceSum(is_label.cast(labels.dtype), [1])
    labels = op.Concat(full(vector(dim(labels, 0), 1), blank, labels.dtype), op.Where(is_label, labels, blank), axis=1)
    labels = op.Where(labels < 0, dim(frames, 2), labels)  # Past the end, the runtime reports it.
    is_unreadable, is_repeat = labels == blank, labels == _previous(labels, blank)

    def read_frame(time: Tensor, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (on_label, on_blank), frame = carried, op.Gather(frames, time)
        skipping = op.Where(is_repeat, RULED_OUT, _previous(on_label, RULED_OUT))
        to_label = _either(on_label, _previous(on_blank, RULED_OUT), skipping) + op.GatherElements(
            frame, labels, axis=1
        )
        to_blank = _either(on_label, on_blank) + op.Gather(frame, [blank], axis=1)
        following = op.Where(is_unreadable, RULED_OUT, to_label), to_blank
        return [op.Where(op.Gather(is_real, time), new, old) for new, old in zip(following, carried)], []

    nothing = full(op.Shape(labels), RULED_OUT, frames.dtype)
    ends, _ = loop(dim(frames, 0), [nothing, _previous(nothing, 0)], read_frame)
    losses = -op.GatherElements(_either(*ends), lengths, axis=1)
    losses = losses * op.Where(losses < -RULED_OUT / 2, constant(1, losses.dtype), math.inf)
    return losses / op.Max(lengths.cast(losses.dtype), 1) if options["reduction"] == "mean" else losses


def _previous(x: Tensor, first: float) -> Tensor:
    return op.Concat(full(vector(dim(x, 0), 1), first, x.dtype), op.Slice(x, [0], [-1], [1]), axis=1)


def _either(*log_chances: Tensor) -> Tensor:
    return op.ReduceLogSumExp(op.Concat(*(op.Unsqueeze(x, [0]) for x in log_chances), axis=0), [0], keepdims=0)
