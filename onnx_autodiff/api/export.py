"""`export`: the source model, with trained weights and statistics in place of its own."""

from __future__ import annotations

from typing import Unpack, overload

import onnx
import onnx_ir as ir

from onnx_autodiff.edits.trained import with_trained_state
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.proto import like
from onnx_autodiff.options.declare import PathLike, declared, documented
from onnx_autodiff.options.running import FitOptions, StateLike
from onnx_autodiff.options.transforms import ExportOptions


@overload
def export(model: onnx.ModelProto, state: StateLike, **options: Unpack[ExportOptions]) -> onnx.ModelProto: ...
@overload
def export(model: PathLike | ir.Model, state: StateLike, **options: Unpack[ExportOptions]) -> ir.Model: ...
@documented(ExportOptions)
def export(model: ModelLike, state: StateLike, **options: Unpack[ExportOptions]) -> ir.Model | onnx.ModelProto:
    """A copy of the source `model` for inference, holding the weights and statistics of `state`.

    Args:
        model: The source that the step model was made from. For a `ModelProto`, a `ModelProto` is returned.
        state: A state file, or arrays by the step model's input names. The optimizer's own state is ignored.

    Raises:
        AutodiffError: A file or an option is bad, or the state belongs to another model.
    """
    exported, _ = with_trained_state(model, declared(FitOptions)["state"].checked(state) or {}, options)
    return like(model, exported)
