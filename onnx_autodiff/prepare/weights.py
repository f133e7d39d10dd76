"""Telling the weights among a model's stored tensors from its other constants."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.scopes import defined_in, operator_name
from onnx_autodiff.graph.tensors import chunks, stored_tensor
from onnx_autodiff.prepare.hoist import is_ours
from onnx_autodiff.shapes.facts import FLOATS


class NotAWeight(StrEnum):
    SCALAR = "scalar constant"
    STATISTIC = "batch-norm statistic"
    SCALE = "quantization scale"
    MASK = "mask"
    UNREACHED = "no gradient reaches it"


# By operator, the inputs that hold fixed numbers.
_FIXED_INPUTS: dict[str, tuple[NotAWeight, tuple[int, ...]]] = {
    "BatchNormalization": (NotAWeight.STATISTIC, (3, 4)),
    "QuantizeLinear": (NotAWeight.SCALE, (1,)),
    "DequantizeLinear": (NotAWeight.SCALE, (1,)),
    "QLinearConv": (NotAWeight.SCALE, (1, 4, 6)),
    "QLinearMatMul": (NotAWeight.SCALE, (1, 4, 6)),
}
_RELABELLING = {"Identity", "Cast", "Reshape"}


def stored_floats(model: ir.Model) -> dict[ir.Value, NotAWeight | None]:
    """Each float tensor that a prepared model stores, with the reason why it is no weight, if there is one."""
    stored = ((value, stored_tensor(value)) for value in defined_in(model.graph) if not is_ours(value))
    return {v: _classify(v, tensor, model) for v, tensor in stored if tensor is not None and tensor.dtype in FLOATS}


def final_uses(value: ir.Value, model: ir.Model) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that compute with `value`, and at which input, seen through copies and calls."""
    for node, index in value.uses():
        if (callee := model.functions.get(node.op_identifier())) is not None:
            yield from final_uses(callee.inputs[index], model)
        elif operator_name(node) in _RELABELLING and index == 0:
            yield from final_uses(node.outputs[0], model)
        else:
            yield node, index


def _classify(value: ir.Value, tensor: ir.TensorProtocol, model: ir.Model) -> NotAWeight | None:
    if not tensor.shape.rank():
        return NotAWeight.SCALAR
    for node, index in final_uses(value, model):
        reason, indices = _FIXED_INPUTS.get(operator_name(node), (None, ()))
        if index in indices:
            return reason
    largest = tensor.dtype.max
    with np.errstate(invalid="ignore"):
        is_mask = any(chunk.size and (chunk.max() >= largest or chunk.min() <= -largest) for chunk in chunks(tensor))
    return NotAWeight.MASK if is_mask else None
