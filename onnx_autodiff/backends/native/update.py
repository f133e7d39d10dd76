"""C source for a step's update, written from the update's own nodes. It passes over each weight once, in place."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.backends.native.formulas import c_type, formula, literal, result_type
from onnx_autodiff.backends.native.kernel import MOST_AXES, Kernel, is_numeric
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.edit import graph_of
from onnx_autodiff.graph.scopes import input_of, name_of, operator_name, producer_of
from onnx_autodiff.graph.tensors import read, stored_tensor
from onnx_autodiff.shapes.facts import Facts, facts_of

_OPERAND = re.compile(r"\b[st]\d+\b")  # A scalar, or a tensor


class _Term(NamedTuple):
    """An expression for the element `i` of a value. One that has a single element is the name of a variable."""

    text: str
    dtype: ir.DataType
    size: int | None  # A gradient's may be unknown until it meets its weight.


def update_kernel(
    last: ir.Node, graph: ir.Graph, operands: Sequence[ir.Value], following: Mapping[str, str], flushes: bool
) -> Kernel | None:
    """For the update in `graph`. It replaces `last`, an Identity of the step's, and waits for the step's other outputs.

    `following` has the output of `graph` that replaces each of the `operands` that is state. If the kernel `flushes`,
    it gives 0 in place of a denormal.
    """
    awaited = [value for value in graph_of(last).outputs if value not in last.outputs]
    inputs = list(dict.fromkeys([input_of(last), *operands, *awaited]))
    if not all(is_numeric(x) and (facts_of(x).rank or 0) <= MOST_AXES for x in inputs):
        return None
    try:
        writer, outputs = _Writer({name_of(x): facts_of(x) for x in operands}), {y.name: y for y in graph.outputs}
        writer.store({name: writer.term(outputs[output]) for name, output in following.items()})
    except Unsupported:
        return None
    if len(writer.sizes) < len(operands):
        return None
    sizes = [writer.sizes[name_of(value)] for value in operands]
    divisible = 0 if writer.sums_a_tensor else sum(writer.sizes[name] for name in following)
    source = f"""{writer.source()}
        static Status SELF(Call *call) {{
            static const Size sizes[] = {{{", ".join(map(str, sizes))}}};
            return update(call, SELF_replace, sizes, {len(sizes)}, {divisible}, {flushes:d});
        }}"""
    return Kernel("update", [last], inputs, last.outputs, source)


class _Writer:
    def __init__(self, operands: Mapping[str, Facts]) -> None:
        self._operands, self._pointers = operands, {name: f"t{index}" for index, name in enumerate(operands)}
        self._declared = {self._pointers[name]: f"{c_type(x.dtype)} *restrict" for name, x in operands.items()}
        self._lines = [f"{self._declared[name]} {name} = operands[{name[1:]}];" for name in self._declared]
        self._names = list(operands)
        self._scalars: dict[tuple[str, str], str] = {}
        self._loops: dict[str, str] = {}  # Weights that are updated alike share one.
        shapes = {name: x.static_shape for name, x in operands.items()}
        self.sizes = {name: math.prod(shape) for name, shape in shapes.items() if shape is not None}
        self.sums_a_tensor = False
        self.term = functools.cache(self._term)

    def source(self) -> str:
        loops = (text.replace("LOOP", name) for text, name in self._loops.items())
        return "\n".join(
            [*loops, "static void SELF_replace(void **operands, int part, int parts) {", *self._lines, "}"]
        )

    def store(self, results: Mapping[str, _Term]) -> None:
        """Results that read a common tensor share a loop, so that none meets an element that another has replaced."""
        groups: list[tuple[set[str], dict[str, _Term]]] = []
        for name, term in results.items():
            if term.size is None or term.size != self.sizes.get(name):
                raise Unsupported(f"'{name}' changes its size")
            if term.size == 1:
                self._lines.append(f"if (parts == 1 || part == parts) *{self._pointers[name]} = {term.text};")
                continue
            tensors = {self._pointers[name], *(x for x in _OPERAND.findall(term.text) if x[0] == "t")}
            members = {self._pointers[name]: term}
            for group in [group for group in groups if group[0] & tensors]:
                groups.remove(group)
                tensors, members = tensors | group[0], group[1] | members
            groups.append((tensors, members))
        for _, members in groups:
            body = [f"{c_type(term.dtype)} y{k} = {term.text};" for k, term in enumerate(members.values())]
            body += [f"{pointer}[i] = y{k};" for k, pointer in enumerate(members)]
            self._lines.append(f"{self._loop(' '.join(body), next(iter(members.values())).size)};")

    def _term(self, value: ir.Value) -> _Term:
        if (name := name_of(value)) in self._operands and value.is_graph_input():
            size = self.sizes.get(name)
            return self._made(f"{self._pointers[name]}[{'i' if size != 1 else 0}]", self._operands[name].dtype, size)
        if (tensor := stored_tensor(value)) is not None and tensor.size == 1:
            return self._made(literal(read(tensor).item()), tensor.dtype, 1)
        node = producer_of(value)
        operator = operator_name(node)
        if operator in ("Identity", "Reshape"):
            return self.term(input_of(node))
        terms = [self.term(input_of(node, index)) for index in range(len(node.inputs))]
        if operator == "If":  # Nothing here can trap, so both branches may be computed.
            branches = (node.attributes[f"{side}_branch"].as_graph() for side in ("then", "else"))
            operator, terms = "Where", [*terms, *(self.term(graph.outputs[value.index() or 0]) for graph in branches)]
        if operator == "ReduceSumSquare" and len(terms) == 1 and "axes" not in node.attributes:
            (x,), self.sums_a_tensor = terms, True
            return self._made(self._loop(f"double x = {x.text}; total += x * x;", x.size), x.dtype, 1)
        sizes = {term.size for term in terms} - {1}
        if len(sizes := sizes - {None} or sizes) > 1 or not terms:
            raise Unsupported(f"its {operator} is not elementwise")
        text = formula(operator, [term.text for term in terms], terms[-1].dtype)
        return self._made(text, result_type(node, terms[-1].dtype), next(iter(sizes), 1))

    def _made(self, text: str, dtype: ir.DataType, size: int | None) -> _Term:
        own = c_type(dtype)
        if size != 1:
            return _Term(f"({own})({text})", dtype, size)
        if (own, text) not in self._scalars:
            name = self._scalars[own, text] = f"s{len(self._scalars)}"
            self._declared[name] = own
            self._lines.append(f"{own} {name} = {text};")
        return _Term(self._scalars[own, text], dtype, 1)

    def _loop(self, body: str, size: int | None) -> str:
        """A call that runs `body` for each `i`, and gives what that added to `total`."""
        parameters = {name: f"x{index}" for index, name in enumerate(dict.fromkeys(_OPERAND.findall(body)))}
        tensors = [self._names[int(pointer[1:])] for pointer in parameters if pointer[0] == "t"]
        if size is None or any(self.sizes.setdefault(name, size) != size for name in tensors):
            raise Unsupported("the size of a gradient is unknown")
        declared = ", ".join(
            ["long long n, int part, int parts", *(f"{self._declared[name]} {own}" for name, own in parameters.items())]
        )
        text = f"""static __attribute__((noinline)) double LOOP({declared}) {{
            double total = 0;
            #pragma clang loop vectorize(enable)
            for (long long i = n * part / parts, end = part < parts ? n * (part + 1) / parts : 0; i < end; i++) {{
                {_OPERAND.sub(lambda found: parameters[found[0]], body)}
            }}
            return total;
        }}"""
        name = self._loops.setdefault(text, f"SELF_loop{len(self._loops)}")
        return f"{name}({', '.join([f'{size}, part, parts', *parameters])})"
