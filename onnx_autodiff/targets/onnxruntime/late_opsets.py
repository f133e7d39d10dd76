"""Refusing an `--opset` above the source's at which onnxruntime can no longer run one of the model's operators."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.graph.schemas import written_opset
from onnx_autodiff.graph.scopes import all_nodes, standard
from onnx_autodiff.targets.target import TargetError, blockers_at

_RANDOM = ("Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
# As of onnxruntime 1.32
_LAST_OPSET = {
    **dict.fromkeys(["GlobalLpPool", "MaxRoiPool", "RoiAlign", *_RANDOM], 21),
    "Swish": 24,
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear", "Optional", "OptionalGetElement", "OptionalHasElement"], 27),
}


def refuse_lost_kernels(model: ir.Model) -> None:
    opset = written_opset(model)
    lost = {operator: last for operator, last in _LAST_OPSET.items() if model.opset_imports[""] <= last < opset}
    if lost and (nodes := standard(all_nodes(model), *lost)):
        remedy = f"Give --opset {min(lost[node.op_type] for node in nodes)} or earlier"
        reasons = dict.fromkeys(nodes, "onnxruntime has no kernel for it there")
        raise TargetError(blockers_at(reasons, model, remedy), f"opset {opset}")
