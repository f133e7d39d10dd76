"""Keeping a backward product from OpenVINO's kernel for quantized weights, which needs the scales along one axis."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import all_nodes, behind, input_of, standard
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import CASTS, DEQUANTIZERS, VIEWS
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.onnxruntime.square_weights import read_a_copy

_DEQUANTIZING = VIEWS | CASTS | DEQUANTIZERS | {"Transpose", "Sub", "Mul"}


def dequantize_before_products(model: ir.Model) -> None:
    for product in filter(is_ours, standard(all_nodes(model), "MatMul", "Gemm")):
        levels = behind(input_of(product, 1), _DEQUANTIZING)
        if stored_tensor(levels) is not None and facts_of(levels).dtype.bitwidth <= 8:
            read_a_copy((product, 1))
