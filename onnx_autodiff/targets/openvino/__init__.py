"""The target for OpenVINO, which needs every rank and every axis before it runs."""

from __future__ import annotations

from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.declare import declare_inner_values, shield_outputs
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.primitives.broadcast import sum_over_fixed_axes
from onnx_autodiff.targets import onnxruntime
from onnx_autodiff.targets.kernels.openvino import OPENVINO
from onnx_autodiff.targets.onnxruntime.images import lower_convolutions
from onnx_autodiff.targets.onnxruntime.pitfalls import avoid_pitfalls
from onnx_autodiff.targets.onnxruntime.portable import make_portable
from onnx_autodiff.targets.onnxruntime.signed_levels import shield_signed_levels
from onnx_autodiff.targets.onnxruntime.square_weights import separate_square_weights
from onnx_autodiff.targets.openvino.captures import copy_captured_outputs
from onnx_autodiff.targets.openvino.carries import refuse_taped_tangents
from onnx_autodiff.targets.openvino.levels import dequantize_before_products
from onnx_autodiff.targets.openvino.transposes import copy_before_transposing
from onnx_autodiff.targets.opsets import lower_opset, lower_with_opset_forms
from onnx_autodiff.targets.target import Only, Target
from onnx_autodiff.targets.webgpu.control import select_updates

TARGET = Target(
    "OpenVINO",
    kernels=[OPENVINO],
    before=[
        Only(refuse_taped_tangents, ["Loop"]),
        select_updates,  # onnxruntime's provider for OpenVINO cannot load the If around a step's update.
        Only(lower_convolutions, ["ConvWeightGrad"]),
    ],
    forms={**onnxruntime.TARGET.forms, f"{PRIVATE_DOMAIN}.SumTo": [sum_over_fixed_axes]},
    lower=lower_with_opset_forms,
    # `verify` runs the result on onnxruntime too. No Loop becomes a Scan, since OpenVINO's cannot read an outer value.
    after=[
        make_portable,
        Only(shield_signed_levels, ["QuantizeLinear", "DequantizeLinear"]),
        avoid_pitfalls,
        dequantize_before_products,
        separate_square_weights,
        Only(copy_before_transposing, ["If", "Loop"]),
        erase_dead_code,
        lower_opset,
        shield_outputs,
        copy_captured_outputs,
        declare_inner_values,
        make_names_unique,
    ],
    backend="openvino",
    carries_sequences=False,
    recomputes_cheap_values=True,
)
