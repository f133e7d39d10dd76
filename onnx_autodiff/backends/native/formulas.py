"""Elementwise operators as C expressions. Each rounds as onnxruntime's own does, and hands a NaN on."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import input_of, operator_name
from onnx_autodiff.shapes.facts import facts_of

TYPES = {
    ir.DataType.FLOAT: "float",
    ir.DataType.DOUBLE: "double",
    ir.DataType.INT32: "int",
    ir.DataType.INT64: "long long",
    ir.DataType.BOOL: "_Bool",
}
_TESTS = {"Less": "<", "Greater": ">", "LessOrEqual": "<=", "GreaterOrEqual": ">=", "Equal": "=="}
_INFIX = {"Add": "+", "Sum": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "And": "&", "Or": "|", **_TESTS}
_FORMS = {
    ("Cast", 1): "{0}",
    ("Neg", 1): "-{0}",
    ("Not", 1): "!{0}",
    ("IsNaN", 1): "{0} != {0}",
    ("Reciprocal", 1): "1 / {0}",
    ("Relu", 1): "{0} < 0 ? 0 : {0}",
    ("Max", 2): "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    ("Min", 2): "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    ("Clip", 3): "({0} < {1} ? {1} : {0}) > {2} ? {2} : {0} < {1} ? {1} : {0}",
    ("Where", 3): "{0} ? {1} : {2}",
}
_FUNCTIONS = {"Sqrt": "sqrt", "Abs": "fabs", "Tanh": "tanh"}


def formula(operator: str, operands: Sequence[str], dtype: ir.DataType) -> str:
    """`dtype` is that of the last operand."""
    if operator in _INFIX:
        return f" {_INFIX[operator]} ".join(operands)
    if operator in _FUNCTIONS and dtype.is_floating_point():
        return f"__builtin_{_FUNCTIONS[operator]}{'f' * (dtype == ir.DataType.FLOAT)}({operands[0]})"
    if (form := _FORMS.get((operator, len(operands)))) is None:
        raise Unsupported(f"it holds a {operator}")
    return form.format(*operands)


def is_square(node: ir.Node) -> bool:
    return node.op_type == "Pow" and facts_of(input_of(node, 1)).numbers == [2] and not facts_of(input_of(node, 1)).rank


def result_type(node: ir.Node, dtype: ir.DataType) -> ir.DataType:
    """`dtype` is that of the last operand."""
    if operator_name(node) == "Cast":
        return ir.DataType(node.attributes.get_int("to", 0))
    return ir.DataType.BOOL if operator_name(node) in (*_TESTS, "IsNaN") else dtype


def c_type(dtype: ir.DataType) -> str:
    if dtype not in TYPES:
        raise Unsupported(f"it computes in {dtype.name.lower()}")
    return TYPES[dtype]


def literal(number: float) -> str:
    if not isinstance(number, float):
        return str(int(number))
    return number.hex() if math.isfinite(number) else f"{math.copysign(1, number)} * __builtin_{abs(number)}()"
