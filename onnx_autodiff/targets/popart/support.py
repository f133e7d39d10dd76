"""What becomes of each operator in this target, for `ops --target popart`."""

from __future__ import annotations

import re

from onnx_autodiff.targets.popart.legalize import legalize  # noqa: F401 (fills the table of forms)
from onnx_autodiff.targets.popart.limits import OPERATORS
from onnx_autodiff.targets.popart.refusals import NO_CONTAINERS, NO_OPERATOR, has_a_form
from onnx_autodiff.targets.popart.static import DATA_DEPENDENT

# PopART has these, but not with ONNX's meaning or for all of their settings.
_NEVER_KEPT = {
    *("DepthToSpace", "Dropout", "GRU", "LSTM", "RNN", "Resize", "RoiAlign", "Round", "Scan", "SpaceToDepth"),
    *("RandomNormalLike", "RandomUniformLike", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"),
}
_FOLDED = {
    **dict.fromkeys(["ConstantOfShape", "EyeLike", "Shape", "Size"], ""),
    **dict.fromkeys(
        ["BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix", "Range"], "its inputs must be constants"
    ),
}
_DATA_DEPENDENT = {"NonMaxSuppression", "NonZero", "Unique", "com.microsoft.MoE", "com.microsoft.QMoE"}
_CONDITIONS = {
    "BitShift": "by a constant",
    "Compress": "the condition must be a constant",
    "If": "both branches must give the same shapes",
    "Loop": "the trip count must be a constant",
    "Pow": "an integer base needs a small constant exponent",
    "QuantizeLinear": "to 8 or 16 bits",
    "Resize": "integers only in the mode nearest",
}


def status(operator: str) -> tuple[str, str]:
    """One of "kept", "lowered", "folded" and "refused", and a note."""
    if re.search("^Sequence|Sequence$|^Optional", operator) and operator != "ReverseSequence":
        return "refused", NO_CONTAINERS
    if operator in _FOLDED:
        return "folded", _FOLDED[operator]
    if operator in _DATA_DEPENDENT:
        return "refused", DATA_DEPENDENT
    if not has_a_form(operator):
        return "refused", NO_OPERATOR
    return "kept" if operator in OPERATORS and operator not in _NEVER_KEPT else "lowered", _CONDITIONS.get(operator, "")
