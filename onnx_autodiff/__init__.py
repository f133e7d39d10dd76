"""Gradients of any ONNX model, as an ONNX model that stock onnxruntime runs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from onnx_autodiff.errors import (
    AutodiffError,
    AutodiffWarning,
    Blocker,
    FileError,
    InconclusiveError,
    NotDifferentiableError,
    Unsupported,
    UsageError,
    VerificationError,
)

if TYPE_CHECKING:
    from onnx_autodiff import subgraphs
    from onnx_autodiff.api.derivatives import grad, hessian, hvp, jacobian, jvp, laplacian, vjp
    from onnx_autodiff.api.explain import Explanation, explain
    from onnx_autodiff.api.export import export
    from onnx_autodiff.api.inspect import InnerInfo, Inspection, StoredInfo, inspect
    from onnx_autodiff.api.ops import OperatorInfo, ops
    from onnx_autodiff.api.state import initial_state
    from onnx_autodiff.emit.call import Call
    from onnx_autodiff.emit.tensor import Tensor, op
    from onnx_autodiff.functions.numpy import Function
    from onnx_autodiff.graph.load import load
    from onnx_autodiff.graph.save import save
    from onnx_autodiff.options.running import FitOptions, FunctionOptions, TrainerOptions, VerifyOptions
    from onnx_autodiff.options.transforms import (
        ExplainOptions,
        GradOptions,
        HessianOptions,
        HvpOptions,
        JacobianOptions,
        JvpOptions,
        LaplacianOptions,
        VjpOptions,
    )
    from onnx_autodiff.options.tuning import EvaluateOptions, FinetuneOptions
    from onnx_autodiff.pipeline.summary import Stitching, ValueInfo
    from onnx_autodiff.rules.custom import gradient_rule
    from onnx_autodiff.runtime.fit import Fitted, fit
    from onnx_autodiff.runtime.progress import Epoch, Progress
    from onnx_autodiff.runtime.trainer import Trainer
    from onnx_autodiff.targets.kernels.fallbacks import Fallback
    from onnx_autodiff.tuning.evaluate import Evaluation, evaluate
    from onnx_autodiff.tuning.finetune import Tuned, finetune
    from onnx_autodiff.verification.report import Check, Report, Status
    from onnx_autodiff.verification.verify import verify

__all__ = [
    "AutodiffError",
    "AutodiffWarning",
    "Blocker",
    "Call",
    "Check",
    "Epoch",
    "EvaluateOptions",
    "Evaluation",
    "ExplainOptions",
    "Explanation",
    "Fallback",
    "FileError",
    "FinetuneOptions",
    "FitOptions",
    "Fitted",
    "Function",
    "FunctionOptions",
    "GradOptions",
    "HessianOptions",
    "HvpOptions",
    "InconclusiveError",
    "InnerInfo",
    "Inspection",
    "JacobianOptions",
    "JvpOptions",
    "LaplacianOptions",
    "NotDifferentiableError",
    "OperatorInfo",
    "Progress",
    "Report",
    "Status",
    "Stitching",
    "StoredInfo",
    "Tensor",
    "Trainer",
    "TrainerOptions",
    "Tuned",
    "Unsupported",
    "UsageError",
    "ValueInfo",
    "VerificationError",
    "VerifyOptions",
    "VjpOptions",
    "evaluate",
    "explain",
    "export",
    "finetune",
    "fit",
    "grad",
    "gradient_rule",
    "hessian",
    "hvp",
    "initial_state",
    "inspect",
    "jacobian",
    "jvp",
    "laplacian",
    "load",
    "op",
    "ops",
    "save",
    "subgraphs",
    "verify",
    "vjp",
]

# Importing onnx takes most of a second, which `--help` should not wait for.
_HOMES = {
    "api.derivatives": ("grad", "hessian", "hvp", "jacobian", "jvp", "laplacian", "vjp"),
    "api.explain": ("Explanation", "explain"),
    "api.export": ("export",),
    "api.inspect": ("Fallback", "InnerInfo", "Inspection", "StoredInfo", "inspect"),
    "api.ops": ("OperatorInfo", "ops"),
    "api.state": ("initial_state",),
    "emit.call": ("Call",),
    "emit.tensor": ("Tensor", "op"),
    "functions.numpy": ("Function",),
    "graph.load": ("load",),
    "graph.save": ("save",),
    "options.running": ("FitOptions", "FunctionOptions", "TrainerOptions", "VerifyOptions"),
    "options.transforms": (
        *("ExplainOptions", "GradOptions", "HessianOptions", "HvpOptions", "JacobianOptions", "JvpOptions"),
        *("LaplacianOptions", "VjpOptions"),
    ),
    "options.tuning": ("EvaluateOptions", "FinetuneOptions"),
    "pipeline.summary": ("Stitching", "ValueInfo"),
    "rules.custom": ("gradient_rule",),
    "runtime.fit": ("Fitted", "fit"),
    "runtime.progress": ("Epoch", "Progress"),
    "runtime.trainer": ("Trainer",),
    "tuning.evaluate": ("Evaluation", "evaluate"),
    "tuning.finetune": ("Tuned", "finetune"),
    "verification.report": ("Check", "Report", "Status"),
    "verification.verify": ("verify",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "subgraphs":
            return importlib.import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
