"""`Tensor` and `op`, which let a formula be written as it reads: `g * op.Cos(x)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.graph.schemas import input_type_variables, schema_for
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes.facts import Facts, Shape, facts_of

END = 2**63 - 1  # A bound for Slice that lies past every end.


@dataclass(slots=True, unsafe_hash=True)
class Tensor:
    """A value in the graph being built. Python numbers that meet it take its type."""

    value: Final[ir.Value]

    __array_ufunc__ = None  # So that `array * tensor` comes here, and numpy does not loop over the array.

    @property
    def facts(self) -> Facts:
        return facts_of(self.value)

    @property
    def dtype(self) -> ir.DataType:
        return self.facts.dtype

    @property
    def shape(self) -> Shape | None:
        """Each size is an int or a symbol. None where the rank is unknown."""
        return self.facts.shape

    @property
    def rank(self) -> int | None:
        return self.facts.rank

    @property
    def numbers(self) -> list[Any] | None:
        """The elements in a flat list, if this is a small constant."""
        return self.facts.numbers

    def cast(self, dtype: ir.DataType) -> Tensor:
        return self if dtype == self.dtype else op.Cast(self, to=dtype)

    def __getitem__(self, cut: slice) -> Tensor:
        """A slice of the first axis. A bound is an int, or a tensor of one element."""
        start, stop = 0 if cut.start is None else cut.start, END if cut.stop is None else cut.stop
        return op.Slice(self, *(bound if isinstance(bound, Tensor) else [bound] for bound in (start, stop)))

    def __add__(self, other: Operand) -> Tensor:
        return op.Add(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return op.Add(self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return op.Sub(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return op.Sub(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self if _is_one(other) else op.Mul(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self * other

    def __truediv__(self, other: Operand) -> Tensor:
        return self if _is_one(other) else op.Div(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return op.Div(other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        """For integers that are not negative."""
        return self / other

    def __mod__(self, other: Operand) -> Tensor:
        return op.Mod(self, other)

    def __neg__(self) -> Tensor:
        return op.Neg(self)

    def __matmul__(self, other: Operand) -> Tensor:
        return op.MatMul(self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return op.Less(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return op.LessOrEqual(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return op.Greater(self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return op.GreaterOrEqual(self, other)

    def __and__(self, other: Tensor) -> Tensor:
        return op.And(self, other)

    def __or__(self, other: Tensor) -> Tensor:
        return op.Or(self, other)

    def __invert__(self) -> Tensor:
        return op.Not(self)

    def __bool__(self) -> bool:
        raise TypeError("a Tensor has no value while the graph is built: use op.Where, or test `is None`")


Operand = Tensor | float | Sequence[float] | Array


def constant(numbers: Any, dtype: ir.DataType | None = None) -> Tensor:
    """Without `dtype`, Python integers become int64 and floats float32."""
    array = np.asarray(numbers)
    if dtype is not None:
        array = array.astype(dtype.numpy())
    elif array.dtype == np.float64 and not isinstance(numbers, np.ndarray):
        array = array.astype(np.float32 if array.size else np.int64)
    return Tensor(current_builder().constant(array))


class Operator:
    """One standard operator. Inputs are positional, with None for an omitted one; attributes are keywords."""

    def __init__(self, op_type: str) -> None:
        self._op_type = op_type

    def __call__(self, *inputs: Operand | None, **attributes: Any) -> Tensor:
        return self.outputs(1, *inputs, **attributes)[0]

    def outputs(self, results: int | Sequence[Facts], /, *inputs: Operand | None, **attributes: Any) -> list[Tensor]:
        """Several outputs, given by their number or by their facts."""
        builder = current_builder()
        schema = schema_for(self._op_type, builder.model.opset_imports[""])
        if schema is None:
            raise AttributeError(f"{self._op_type} is not an operator of opset {builder.model.opset_imports['']}")
        values: Sequence[ir.Value | None] = [operand.value for operand in inputs if isinstance(operand, Tensor)]
        if len(values) < len(inputs):
            values = _with_constants(inputs, input_type_variables(schema))
        return [Tensor(value) for value in builder.emit(self._op_type, values, attributes, outputs=results)]


class _Operators:
    def __getattr__(self, op_type: str) -> Operator:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        vars(self)[op_type] = operator = Operator(op_type)
        return operator


op = _Operators()


def _with_constants(operands: Sequence[Operand | None], variables: Sequence[str]) -> list[ir.Value | None]:
    """Plain numbers take the type of a tensor that has the same type variable."""
    typed = [(variables[min(index, len(variables) - 1)], operand) for index, operand in enumerate(operands)]
    bound = {variable: operand.dtype for variable, operand in typed if isinstance(operand, Tensor)}
    return [_value(operand, bound.get(variable)) for variable, operand in typed]


def _value(operand: Operand | None, dtype: ir.DataType | None) -> ir.Value | None:
    if operand is None:
        return None
    return (operand if isinstance(operand, Tensor) else constant(operand, dtype)).value


def _is_one(operand: Operand) -> bool:
    return isinstance(operand, int | float) and operand == 1
