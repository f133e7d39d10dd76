"""C source for a step's update, written from the update's own nodes. It passes over each weight once, in place."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import input_of, name_of, operator_name, producer_of
from onnx_autodiff.graph.tensors import Array, read, stored_tensor

ENTRY = "update"  # It takes the addresses of the operands, in their order.

_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long", "bool": "_Bool"}
_TESTS = {"Less": "<", "Greater": ">", "LessOrEqual": "<=", "GreaterOrEqual": ">=", "Equal": "==", "And": "&&"}
_INFIX = {"Add": "+", "Sum": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", **_TESTS}
_FUNCTIONS = {"Sqrt": "sqrt", "Abs": "fabs", "Tanh": "tanh", "Max": "fmax", "Min": "fmin"}
_OPERAND = re.compile(r"\b[st]\d+\b")  # A scalar, or a tensor


class _Term(NamedTuple):
    """An expression for the element `i` of a value. One that has a single element is the name of a variable."""

    text: str
    type: str
    size: int


def kernel_source(graph: ir.Graph, operands: Mapping[str, Array], following: Mapping[str, str]) -> str:
    """`following` has the output that replaces each operand of the state.

    Raises:
        Unsupported: An operator or a type has no form here.
    """
    writer, outputs = _Writer(operands), {value.name: value for value in graph.outputs}
    writer.store({name: writer.term(outputs[output]) for name, output in following.items()})
    return writer.source()


class _Writer:
    def __init__(self, operands: Mapping[str, Array]) -> None:
        self._arrays, self._pointers = operands, {name: f"t{index}" for index, name in enumerate(operands)}
        self._declared = {self._pointers[name]: f"{_type(x.dtype.name)} *restrict" for name, x in operands.items()}
        self._lines = [f"{self._declared[name]} {name} = operands[{name[1:]}];" for name in self._declared]
        self._scalars: dict[tuple[str, str], str] = {}
        self._loops: dict[str, str] = {}  # Weights that are updated alike share one.
        self.term = functools.cache(self._term)

    def source(self) -> str:
        loops = (text.replace("LOOP", name) for text, name in self._loops.items())
        return "\n".join([*loops, f"void {ENTRY}(void **operands) {{", *self._lines, "}"])

    def store(self, results: Mapping[str, _Term]) -> None:
        """Results that read a common tensor share a loop, so that none meets an element that another has replaced."""
        groups: list[tuple[set[str], dict[str, _Term]]] = []
        for name, term in results.items():
            if term.size != self._arrays[name].size:
                raise Unsupported(f"'{name}' changes its size")
            if term.size == 1:
                self._lines.append(f"*{self._pointers[name]} = {term.text};")
                continue
            tensors = {self._pointers[name], *(x for x in _OPERAND.findall(term.text) if x[0] == "t")}
            members = {self._pointers[name]: term}
            for group in [group for group in groups if group[0] & tensors]:
                groups.remove(group)
                tensors, members = tensors | group[0], group[1] | members
            groups.append((tensors, members))
        for _, members in groups:
            body = [f"{term.type} y{k} = {term.text};" for k, term in enumerate(members.values())]
            body += [f"{pointer}[i] = y{k};" for k, pointer in enumerate(members)]
            self._lines.append(f"{self._loop(' '.join(body), next(iter(members.values())).size)};")

    def _term(self, value: ir.Value) -> _Term:
        if (name := name_of(value)) in self._arrays and value.is_graph_input():
            array = self._arrays[name]
            return self._made(f"{self._pointers[name]}[{'i' if array.size != 1 else 0}]", array.dtype.name, array.size)
        if (tensor := stored_tensor(value)) is not None and tensor.size == 1:
            return self._made(_literal(read(tensor).item()), tensor.dtype.numpy().name, 1)
        node = producer_of(value)
        operator = operator_name(node)
        if operator in ("Identity", "Reshape"):
            return self.term(input_of(node))
        terms = [self.term(input_of(node, index)) for index in range(len(node.inputs))]
        if operator == "If":  # Nothing here can trap, so both branches may be computed.
            branches = (node.attributes[f"{side}_branch"].as_graph() for side in ("then", "else"))
            operator, terms = "Where", [*terms, *(self.term(graph.outputs[value.index() or 0]) for graph in branches)]
        if operator == "ReduceSumSquare" and len(terms) == 1 and "axes" not in node.attributes:
            (x,) = terms
            return self._made(self._loop(f"double x = {x.text}; total += x * x;", x.size), x.type, 1)
        sizes = {term.size for term in terms} - {1}
        if len(sizes) > 1 or not terms:
            raise Unsupported(f"its {operator} is not elementwise")
        result = ir.DataType(node.attributes.get_int("to", 0)).numpy().name if operator == "Cast" else terms[-1].type
        return self._made(_formula(operator, terms), "bool" if operator in _TESTS else result, min(sizes, default=1))

    def _made(self, text: str, dtype: str, size: int) -> _Term:
        own = _type(dtype)
        if size != 1:
            return _Term(f"({own})({text})", own, size)
        if (own, text) not in self._scalars:
            name = self._scalars[own, text] = f"s{len(self._scalars)}"
            self._declared[name] = own
            self._lines.append(f"{own} {name} = {text};")
        return _Term(self._scalars[own, text], own, 1)

    def _loop(self, body: str, size: int) -> str:
        """A call that runs `body` for each `i`, and gives what that added to `total`."""
        parameters = {name: f"x{index}" for index, name in enumerate(dict.fromkeys(_OPERAND.findall(body)))}
        declared = ", ".join(["long long n", *(f"{self._declared[name]} {own}" for name, own in parameters.items())])
        text = f"""static __attribute__((noinline)) double LOOP({declared}) {{
            double total = 0;
            #pragma clang loop vectorize(enable)
            for (long long i = 0; i < n; i++) {{ {_OPERAND.sub(lambda found: parameters[found[0]], body)} }}
            return total;
        }}"""
        return f"{self._loops.setdefault(text, f'loop{len(self._loops)}')}({', '.join([str(size), *parameters])})"


def _formula(operator: str, terms: list[_Term]) -> str:
    texts, is_float = [term.text for term in terms], terms[-1].type in ("float", "double")
    if operator in _INFIX:
        return f" {_INFIX[operator]} ".join(texts)
    if operator in _FUNCTIONS and is_float and len(terms) <= 2:
        return f"__builtin_{_FUNCTIONS[operator]}{'f' * (terms[-1].type == 'float')}({', '.join(texts)})"
    if (form := {"Where": "{} ? {} : {}", "Neg": "-{}", "Cast": "{}"}.get(operator)) is None:
        raise Unsupported(f"it holds a {operator}")
    return form.format(*texts)


def _type(name: str) -> str:
    """`name` is NumPy's or C's."""
    if name not in (*_TYPES, *_TYPES.values()):
        raise Unsupported(f"it computes in {name}")
    return _TYPES.get(name, name)


def _literal(number: float) -> str:
    if not isinstance(number, float):
        return str(int(number))
    return number.hex() if math.isfinite(number) else f"{math.copysign(1, number)} * __builtin_{abs(number)}()"
