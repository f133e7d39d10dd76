"""Constants that PyTorch's exporters store like weights, and that PyTorch itself would never train."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection

import onnx_ir as ir

from onnx_autodiff.engine.diagnosis import some
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import chunks, stored_tensor
from onnx_autodiff.prepare.weights import final_uses

# Names that the exporters make up. The second kind also goes to weights that they have rearranged.
_TRACED = re.compile(r".*Constant(_\d+)?_output_0(_\d+)?")
_FOLDED = re.compile(r"(.*\.)?(val|onnx::InstanceNormalization)(_\d+)+")
_FIRST_STATES = {("LSTM", 5), ("LSTM", 6), ("GRU", 5), ("RNN", 5)}


def seeming_constants(weights: Collection[ir.Value], model: ir.Model) -> list[ir.Value]:
    """Call it before any operator is expanded."""
    traced = {value for value in weights if _TRACED.fullmatch(name_of(value))}
    if len(traced) == len(weights):  # A traced function's weights are all constants to the exporter.
        return []
    return [value for value in weights if value in traced or _is_folded_constant(value, model)]


def warning_of_constants(constants: Collection[ir.Value]) -> str:
    names = sorted(map(name_of, constants))
    selectors = dict.fromkeys("*Constant*_output_0*" if _TRACED.fullmatch(name) else name for name in names)
    flags = " ".join(f"--freeze {shlex.quote(selector)}" for selector in selectors)
    return f"{some(names)} will be trained, but PyTorch may have held constants there. To keep them, give {flags}."


def _is_folded_constant(value: ir.Value, model: ir.Model) -> bool:
    if not _FOLDED.fullmatch(name_of(value)) or (tensor := stored_tensor(value)) is None:
        return False

    def needs_a_constant(node: ir.Node, index: int) -> bool:
        is_group_norm = node.op_type == "InstanceNormalization" and index > 0  # A real one's weights keep their names.
        is_factor = node.op_type in ("Mul", "Div") and tensor.size == 1
        return is_group_norm or is_factor or (node.op_type, index) in _FIRST_STATES

    return any(needs_a_constant(*use) for use in final_uses(value, model)) and _is_uniform(tensor)


def _is_uniform(tensor: ir.TensorProtocol) -> bool:
    return all(chunk.min() == chunk.max() for chunk in chunks(tensor))
