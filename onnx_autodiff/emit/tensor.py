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
from onnx_autodiff.shapes.dims import is_size
from onnx_autodiff.shapes.facts import Facts, Shape, facts_of

END = 2**63 - 1  # A bound for Slice that lies past every end.


@dataclass(slots=True, eq=False)
class Tensor:
    """A value in the graph being built. Its operators compute what NumPy's do, or raise `TypeError`.

    Python numbers that meet it take its type. Since `==` builds a node, compare and hash a tensor by its `value`.
    """

    value: Final[ir.Value]

    __array_ufunc__ = None  # So that `array * tensor` comes here, and numpy does not loop over the array.
    __iter__ = None  # Python would otherwise count through `__getitem__` without end.

    @property
    def facts(self) -> Facts:
        return facts_of(self.value)

    @property
    def dtype(self) -> ir.DataType:
        return facts_of(self.value).dtype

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
        if not isinstance(cut, slice):
            raise TypeError("a Tensor takes only a slice of its first axis: use op.Slice, op.Gather or op.Unsqueeze")
        step = 1 if cut.step is None else cut.step
        if not isinstance(step, int) or not step or (step < 0 and cut != slice(None, None, step)):
            raise TypeError(
                "the step of a slice must be a positive int, or a negative one with no bounds: use op.Slice"
            )
        first, last = (0, END) if step > 0 else (-1, -END)
        bounds = first if cut.start is None else cut.start, last if cut.stop is None else cut.stop
        start, stop = (bound if isinstance(bound, Tensor) else [bound] for bound in bounds)
        return op.Slice(self, start, stop) if step == 1 else op.Slice(self, start, stop, [0], [step])

    def __add__(self, other: Operand) -> Tensor:
        return _arithmetic("Add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return self + other

    def __sub__(self, other: Operand) -> Tensor:
        return _arithmetic("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return _arithmetic("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self if _is_one(other) else _arithmetic("Mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self * other

    def __truediv__(self, other: Operand) -> Tensor:
        return self if _is_one(other) and self.facts.is_float else _divide(*_alike(self, other))

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _divide(*_alike(other, self))

    def __floordiv__(self, other: Operand) -> Tensor:
        return self if _is_one(other) and self.dtype.is_integer() else _floor_divide(*_alike(self, other))

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return _floor_divide(*_alike(other, self))

    def __mod__(self, other: Operand) -> Tensor:
        return _remainder(*_alike(self, other))

    def __rmod__(self, other: Operand) -> Tensor:
        return _remainder(*_alike(other, self))

    def __pow__(self, other: Operand) -> Tensor:
        return op.Pow(*_alike(self, other))

    def __neg__(self) -> Tensor:
        return _arithmetic("Neg", self)

    def __matmul__(self, other: Operand) -> Tensor:
        return _arithmetic("MatMul", self, other)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return op.Equal(*_alike(self, other))

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return ~(self == other)

    def __lt__(self, other: Operand) -> Tensor:
        return _arithmetic("Less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return _arithmetic("LessOrEqual", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return _arithmetic("Greater", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return _arithmetic("GreaterOrEqual", self, other)

    def __and__(self, other: Tensor) -> Tensor:
        return _logic("And", self, other)

    def __or__(self, other: Tensor) -> Tensor:
        return _logic("Or", self, other)

    def __invert__(self) -> Tensor:
        return _logic("Not", self)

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


def _alike(*operands: Operand) -> list[Tensor]:
    """As tensors of one type. Where NumPy would promote one of them, the formula must say how."""
    dtype, *others = [x.dtype for x in operands if isinstance(x, Tensor)]
    for other in others:
        if other != dtype:
            raise TypeError(f"{dtype.name.lower()} meets {other.name.lower()}: convert one of them with .cast()")
    return [x if isinstance(x, Tensor) else _exactly(x, dtype) for x in operands]


def _exactly(numbers: Operand, dtype: ir.DataType) -> Tensor:
    if not _fits(np.asarray(numbers), dtype):
        raise TypeError(f"{numbers!r} is no {dtype.name.lower()}: convert the tensor with .cast()")
    return constant(numbers, dtype)


def _fits(numbers: Array, dtype: ir.DataType) -> bool:
    if numbers.dtype.kind in "OSU" or dtype.is_floating_point():
        return numbers.dtype.kind not in "OSU"
    with np.errstate(invalid="ignore"):
        return np.array_equal(numbers.astype(dtype.numpy()), numbers)


def _arithmetic(op_type: str, *operands: Operand) -> Tensor:
    tensors = _alike(*operands)
    if tensors[0].dtype == ir.DataType.BOOL:
        raise TypeError(f"ONNX has no {op_type} of booleans: convert them with .cast(), or use & | ~")
    return Operator(op_type)(*tensors)


def _logic(op_type: str, *operands: Operand) -> Tensor:
    tensors = _alike(*operands)
    if tensors[0].dtype != ir.DataType.BOOL:
        raise TypeError(f"& | ~ take booleans: compare first, or use op.Bitwise{op_type}")
    return Operator(op_type)(*tensors)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_floating_point():
        raise TypeError("/ takes floats: convert with .cast(), or use //")
    return op.Div(a, b)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_floating_point():
        return op.Round((a - a % b) / b)  # Floor would take 1 // 0.1 for 10.
    # Div rounds towards zero, which is down only if nothing is negative.
    items = [*(a.facts.items or [None]), *(b.facts.items or [None])]
    return _arithmetic("Div", a if not a.dtype.is_signed() or all(map(is_size, items)) else a - a % b, b)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """It has the sign of `b`. For floats, ONNX has only the one with the sign of `a`."""
    if not a.dtype.is_floating_point():
        return _arithmetic("Mod", a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(rest * op.Sign(b) < 0, rest + b, rest)
