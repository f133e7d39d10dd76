"""The operators of `ai.onnx.ml` that no gradient passes. The others are expanded."""

from __future__ import annotations

from onnx_autodiff.prepare.expand.classical import ML
from onnx_autodiff.rules.registry import Flow, no_gradient

no_gradient(
    Flow.UNSUPPORTED,
    "is made of decision trees, whose output is piecewise constant and has no useful gradient",
    *(f"{ML}.TreeEnsemble{kind}" for kind in ("", "Classifier", "Regressor")),
)
no_gradient(
    Flow.FLAT, "is piecewise constant", *(f"{ML}.{name}" for name in ("Binarizer", "LabelEncoder", "OneHotEncoder"))
)
