"""For `--dtype float64`: forms for the operators that onnxruntime computes only in float32."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import Replacement
from onnx_autodiff.errors import Blocker
from onnx_autodiff.graph.marks import RETYPED
from onnx_autodiff.graph.scopes import all_nodes, operator_name
from onnx_autodiff.prepare.expand.registry import EXPANSIONS
from onnx_autodiff.primitives.registry import Form, Forms
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.doubles import elementwise, images
from onnx_autodiff.targets.target import blockers_at

_EXPANDED = ("LSTM", "GRU", "RNN", "GridSample", "DeformConv", "Attention", "RotaryEmbedding")
_FORMS: dict[str, Form] = {**elementwise.FORMS, **images.FORMS, **{name: EXPANSIONS[name] for name in _EXPANDED}}
_FORMLESS = (
    *("Det", "MaxRoiPool", "MaxUnpool", "Col2Im", "Multinomial", "TfIdfVectorizer"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"),
)


def with_double_forms(model: ir.Model, forms: Forms) -> Forms:
    def for_doubles(n: Call) -> Replacement:
        return _FORMS[n.node.op_type](n) if _takes_doubles(n.node) else None

    if model.meta.get(RETYPED) != ir.DataType.DOUBLE:
        return forms
    return {**forms, **{operator: [for_doubles, *forms.get(operator, ())] for operator in _FORMS}}


def lacking_double_kernels(model: ir.Model) -> list[Blocker]:
    def lacks_one(node: ir.Node) -> bool:
        is_foreign = node.domain in ("com.microsoft", "ai.onnx.ml") and node.op_type != "LabelEncoder"
        is_single = is_foreign or operator_name(node) in (*_FORMS, *_FORMLESS) or _is_rough_transform(node)
        return is_single and _takes_doubles(node)

    nodes = filter(lacks_one, all_nodes(model)) if model.meta.get(RETYPED) == ir.DataType.DOUBLE else ()
    return blockers_at(dict.fromkeys(nodes, "onnxruntime has no float64 kernel for it"), model, "Leave out --dtype")


def _is_rough_transform(node: ir.Node) -> bool:
    """onnxruntime's DFT has all the digits of float64 only for a length that is a power of two."""
    if operator_name(node) != "DFT":
        return False
    x, length, axis = (value and facts_of(value) for value in (*node.inputs, None, None)[:3])
    along = axis.items if axis else [node.attributes.get_int("axis", -2)]
    if length is not None or x is None or x.shape is None or not along or not isinstance(along[0], int):
        size = length.items[0] if length and length.items else None
    else:
        size = x.shape[along[0]]
        size = 2 * (size - 1) if all(map(node.attributes.get_int, ("inverse", "onesided"))) else size
    return not isinstance(size, int) or size.bit_count() != 1


def _takes_doubles(node: ir.Node) -> bool:
    return any(x is not None and facts_of(x).dtype == ir.DataType.DOUBLE for x in node.inputs)
