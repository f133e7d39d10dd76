"""The steps of preparation, in their order."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.prepare import dequantized, expand  # noqa: F401 (they also tell the shapes of fused operators)
from onnx_autodiff.prepare.attribute_weights import lift_attribute_weights
from onnx_autodiff.prepare.checks import check_facts
from onnx_autodiff.prepare.functions import bind_attributes, settle_facts
from onnx_autodiff.prepare.hoist import hoist_weights
from onnx_autodiff.prepare.opset import upgrade
from onnx_autodiff.prepare.sizes import fix_sizes
from onnx_autodiff.shapes.infer import infer_model


def prepare(source: ModelLike, dims: Sequence[str] = (), input_shapes: Sequence[str] = ()) -> ir.Model:
    """A copy that computes the same, with a recent opset, unique names, all weights in the main graph, and facts."""
    model = working_copy(source)
    fix_sizes(model.graph, dims, input_shapes)
    bind_attributes(model)
    hoist_weights(model)
    make_names_unique(model)
    upgrade(model)
    make_names_unique(model)
    refresh_facts(model)
    check_facts(model)
    if lift_attribute_weights(model):
        refresh_facts(model)
    return model


def refresh_facts(model: ir.Model) -> None:
    infer_model(model)
    settle_facts(model)
