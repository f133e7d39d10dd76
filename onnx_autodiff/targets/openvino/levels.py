"""Keeping a backward product from OpenVINO's kernel for quantized weights, which needs the scales along one axis."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import all_nodes, behind, input_of, standard
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import CASTS, DEQUANTIZERS, VIEWS
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.onnxruntime.square_weights import read_copies

_DEQUANTIZING = VIEWS | CASTS | DEQUANTIZERS | {"Transpose", "Sub", "Mul"}


def dequantize_before_products(model: ir.Model) -> None:
    products = filter(is_ours, standard(all_nodes(model), "MatMul", "Gemm"))
    read_copies(node for node in products if _holds_levels(behind(input_of(node, 1), _DEQUANTIZING)))


def _holds_levels(value: ir.Value) -> bool:
    return stored_tensor(value) is not None and facts_of(value).dtype.bitwidth <= 8
