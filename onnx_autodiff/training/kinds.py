"""The formula of each kind of loss, and what it takes."""

from __future__ import annotations

from collections.abc import Callable

from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.options.losses import LossOptions
from onnx_autodiff.training import losses
from onnx_autodiff.training.contrastive import contrastive
from onnx_autodiff.training.ctc import ctc

CONTRASTIVE, CTC = "contrastive", "ctc"

FORMULAS: dict[str, Callable[[losses.Prediction, Tensor, LossOptions], Tensor]] = {
    "mse": losses.mse,
    "l1": losses.l1,
    "huber": losses.huber,
    "cross-entropy": losses.cross_entropy,
    "causal-lm": losses.cross_entropy,
    "bce": losses.bce,
    "kl": losses.kl,
    "cosine": losses.cosine,
    "focal": losses.focal,
    "binary-focal": losses.binary_focal,
    "dice": losses.dice,
    "binary-dice": losses.binary_dice,
    CTC: ctc,
    CONTRASTIVE: contrastive,
}
# By their targets
TAKING_LABELS = ("cross-entropy", "causal-lm", "focal", "dice")
TAKING_CHANCES = ("bce", "binary-focal", "binary-dice")  # One for each element, from 0 to 1
TAKING_LISTS = (CTC, CONTRASTIVE)  # Integers for each example, whatever the output's shape

TAKING_LOGITS = (*TAKING_LABELS, *TAKING_CHANCES, "kl", CTC)
ALONG_AN_AXIS = (*TAKING_LABELS, *TAKING_LISTS, "kl", "cosine")
BY_EXAMPLE = ("dice", "binary-dice", *TAKING_LISTS)  # Their mean is over the examples, however long those are.
# The kinds to which each of these options applies
TAKING_OPTION = {
    "label_smoothing": ("cross-entropy", "causal-lm"),
    "scores": TAKING_LOGITS,
    "class_weights": (*TAKING_LABELS, "bce", "binary-focal"),
    "focal_gamma": ("focal", "binary-focal"),
    "temperature": ("kl", CONTRASTIVE),
    "blank": (CTC,),
}
