"""Forms of the operators that work element by element."""

from __future__ import annotations

import functools
import math
import operator

import onnx_ir as ir

from onnx_autodiff.emit.arrays import full
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Operator, Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.schemas import input_type_variables, schema_for
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.targets.opsets.elementwise import (
    clip_by_extremes,
    extreme_of_integers,
    power_in_one_type,
    relu_of_integers,
)
from onnx_autodiff.targets.popart.limits import ARITHMETIC, DEVICE_TYPES, NARROWED, OPERATORS, OPSET, spelled
from onnx_autodiff.targets.popart.registry import form
from onnx_autodiff.targets.popart.static import known, setting, sizes

FLOAT, INT32, BOOL = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.BOOL

_LARGEST_POWER = 32
# At opset 11, ONNX or onnxruntime has these for fewer types than PopART.
_ONLY_FOR = dict.fromkeys(["Abs", "Equal", "Greater", "Less", "Pad", "Where"], ARITHMETIC)


def in_a_wider_type(n: Call) -> list[Tensor] | None:
    """A node whose operator lacks its type, computed in one that holds each of its values."""
    name = operator_name(n.node)
    if name not in OPERATORS or n.schema is None or (operand := n.optional(OPERATORS[name].operand)) is None:
        return None
    narrow = NARROWED.get(operand.dtype, operand.dtype)
    allowed = OPERATORS[name].types & _ONLY_FOR.get(name, DEVICE_TYPES) & _standard_types(name)
    if narrow in allowed or narrow not in DEVICE_TYPES:
        return None
    if narrow.bitwidth == 32:
        raise Unsupported(f"PopART does not have it for {spelled(operand.dtype)}")
    wide = INT32 if INT32 in allowed and not operand.facts.is_float else FLOAT
    given = map(n.optional, range(len(n.node.inputs)))
    inputs = [x if x is None or x.dtype != narrow else x.cast(wide) for x in given]
    results = Operator(name).outputs(len(n.outputs), *inputs, **n.node.attributes)
    return [result.cast(y.dtype) for result, y in zip(results, n.outputs)]


@functools.cache
def _standard_types(name: str) -> set[ir.DataType]:
    schema = schema_for(name, OPSET)
    assert schema is not None
    variable = input_type_variables(schema)[OPERATORS[name].operand]
    listed = next(c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == variable)
    return {dtype for dtype in DEVICE_TYPES if f"tensor({dtype.name.lower()})" in listed}


@form("Where")
def where(n: Call) -> Tensor | None:
    condition, a, b = n.inputs
    return (condition & a) | (~condition & b) if a.dtype == BOOL else None


@form("IsInf")
def is_inf(n: Call) -> Tensor | None:
    (x,), below, above = n.inputs, n.int("detect_negative"), n.int("detect_positive")
    if below == above:
        return None if above else full(sizes(x), False, BOOL)
    return op.Equal(x, math.inf if above else -math.inf)


@form("Clip")
def clip(n: Call) -> Tensor | None:
    bounds = n.optional(1), n.optional(2)
    is_plain = n.output.dtype == FLOAT and all(bound is not None and known(bound) is not None for bound in bounds)
    return None if is_plain else clip_by_extremes(n)


form("Max", "Min")(extreme_of_integers)
form("Relu")(relu_of_integers)


@form("Xor")
def xor(n: Call) -> Tensor:
    return ~op.Equal(*n.inputs)


@form("Pow")
def power(n: Call) -> Tensor | None:
    base, exponent = n.inputs
    if base.facts.is_float:
        return power_in_one_type(n)
    first, *others = setting(exponent, "exponent")
    if others or first not in range(1, _LARGEST_POWER):
        raise Unsupported("an integer can be raised only to one small, whole power")
    return op.Expand(functools.reduce(operator.mul, [base] * int(first)), sizes(n.output))


@form("Mod")
def modulo(n: Call) -> Tensor | None:
    """At opset 11, a remainder of floats always has the sign of the dividend."""
    a, b = n.inputs
    if n.int("fmod") or not a.facts.is_float:
        return None
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Sign(rest) * op.Sign(b) < 0, rest + b, rest)


@form("Round")
def round_(n: Call) -> Tensor:
    """Poplar's own probably sends halves away from zero, not to the even number."""
    (x,) = n.inputs
    below = op.Floor(x)
    is_odd = below > 2 * op.Floor(below * 0.5)
    return op.Where((x - below > 0.5) | (op.Equal(x - below, 0.5) & is_odd), below + 1, below)


@form("Asinh")
def asinh(n: Call) -> Tensor | None:
    """PopART's formula cancels for large negative numbers."""
    (x,) = n.inputs
    array, producer = known(x), x.value.producer()
    is_positive = not (array < 0).any() if array is not None else producer is not None and producer.op_type == "Abs"
    return None if is_positive else op.Sign(x) * op.Asinh(op.Abs(x))


@form("Dropout")
def dropout(n: Call) -> list[Tensor]:
    """PopART's own drops nothing in an inference session."""
    x, ratio, training = n.inputs[0], n.optional(1), n.optional(2)
    if training is None or training.numbers == [False]:
        return [x, full(sizes(x), True, BOOL)]
    rate = training.cast(FLOAT) * (constant(0.5) if ratio is None else ratio.cast(FLOAT))
    kept = ~(op.RandomUniform(shape=sizes(x)) < rate)
    return [x * kept.cast(x.dtype) / (1 - rate).cast(x.dtype), kept]


@form("RandomNormalLike", "RandomUniformLike")
def random_like(n: Call) -> Tensor:
    """The input may have a type that the device lacks, and only its shape matters."""
    attributes = {**n.node.attributes, "dtype": n.output.dtype, "shape": sizes(n.inputs[0])}
    return Operator(n.node.op_type.removesuffix("Like"))(**attributes)
