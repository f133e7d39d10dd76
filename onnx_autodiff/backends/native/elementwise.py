"""Elementwise nodes that follow each other, as one loop. Its arithmetic rounds exactly as theirs does."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.backends.native.formulas import TYPES, formula, literal
from onnx_autodiff.backends.native.kernel import MOST_TENSORS, Kernel, has_port, is_small
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import input_of, made_by, operator_name, reads
from onnx_autodiff.graph.traits import VIEWS
from onnx_autodiff.shapes.facts import Shape, facts_of

_TYPES = {dtype: TYPES[dtype] for dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BOOL)}
_FUNCTIONS = ("Exp", "Sigmoid", "Tanh", "Erf")  # In elementwise.c
_COPIES = VIEWS | {"Expand"}
_MOST_NODES = 64


Readers = Mapping[ir.Value, Sequence[ir.Node]]


def fused(graph: ir.Graph, varying: Container[ir.Value]) -> Iterator[Kernel]:
    """Only values that are `varying` count, since the rest are folded."""
    readers = defaultdict(list)
    for node in graph:
        for value in reads(node):
            readers[value].append(node)
    for nodes in _groups(graph, varying, readers):
        # A Where is worth it even alone, since onnxruntime's branches on each element.
        if sum(1 + (node.op_type == "Where") for node in nodes if node.op_type not in VIEWS) > 1:
            ports = _ports(nodes, readers)
            yield Kernel("elementwise", nodes, *ports, _source(nodes, *ports))


def _groups(graph: ir.Graph, varying: Container[ir.Value], readers: Readers) -> Iterable[list[ir.Node]]:
    """A node joins the group of its first reader, so nothing needs it before that group's last node runs."""
    order = {node: index for index, node in enumerate(graph)}
    groups: dict[ir.Node, list[ir.Node]] = {}  # By their last nodes
    last: dict[ir.Node, ir.Node] = {}
    for node in (node for node in reversed(graph) if _is_fusible(node) and node.outputs[0] in varying):
        (y,), is_copy = node.outputs, node.op_type in _COPIES
        homes = {last.get(reader, reader) for reader in readers[y]}
        group = groups.get(min(homes, key=order.__getitem__, default=node), [])
        if (
            0 < len(group) < _MOST_NODES
            and _extent(group[0].outputs[0]) == _extent(y)
            and (not is_copy or (len(homes) == 1 and _is_free(node, readers[y])))
            and sum(map(len, _ports([node, *group], readers))) <= MOST_TENSORS
        ):
            last[node] = group[-1]
            group.insert(0, node)
        elif not is_copy:
            groups[node] = [node]
    return groups.values()


def _ports(nodes: Sequence[ir.Node], readers: Readers) -> tuple[list[ir.Value], list[ir.Value]]:
    made = [node.outputs[0] for node in nodes]
    inputs = [x for x in dict.fromkeys(x for node in nodes for x in _operands(node)) if x not in made]
    return inputs, [y for y in made if y.is_graph_output() or any(node not in nodes for node in readers[y])]


def _operands(node: ir.Node) -> list[ir.Value]:
    return [x for x in node.inputs[: 1 if node.op_type in _COPIES or _is_square(node) else None] if x is not None]


def _is_square(node: ir.Node) -> bool:
    return node.op_type == "Pow" and facts_of(input_of(node, 1)).numbers == [2] and not facts_of(input_of(node, 1)).rank


def _expression(node: ir.Node, operands: Sequence[str]) -> str:
    dtype, operator = facts_of(_operands(node)[-1]).dtype, operator_name(node)
    if _is_square(node):
        return formula("Mul", [*operands] * 2, dtype)
    if operator in _FUNCTIONS:
        return f"{operator}({operands[0]})"
    if operator == "HardSigmoid":
        slope, offset = (literal(node.attributes.get_float(*pair)) for pair in (("alpha", 0.2), ("beta", 0.5)))
        return f"clamped({operands[0]} * (float)({slope}) + (float)({offset}), 0, 1)"
    return operands[0] if operator in _COPIES else formula(operator, operands, dtype)


def _is_fusible(node: ir.Node) -> bool:
    if node.domain or len(node.outputs) != 1 or not node.inputs or None in node.inputs or node.op_type == "Mod":
        return False
    if node.op_type in (*_FUNCTIONS, "HardSigmoid") and facts_of(node.outputs[0]).dtype != ir.DataType.FLOAT:
        return False
    if not all(map(_fits, (*_operands(node), *node.outputs))) or is_small(node.outputs[0]):
        return False
    # onnxruntime itself fuses what follows a frozen convolution, in a layout of its own.
    if any(input_of(conv, 1).is_initializer() for x in node.inputs if (conv := made_by(x, "Conv"))):
        return False
    try:
        return bool(_expression(node, ["x"] * len(_operands(node))))
    except Unsupported:
        return False


def _fits(value: ir.Value) -> bool:
    return has_port(value) and facts_of(value).dtype in _TYPES


def _is_free(copy: ir.Node, readers: Sequence[ir.Node]) -> bool:
    """Whether the loop can read the input of a view or an Expand in its place."""
    (y,), extent = copy.outputs, _extent(copy.outputs[0])
    if copy.op_type != "Expand":
        return _extent(input_of(copy)) == extent and not y.is_graph_output()
    others = ([x for x in _operands(node) if not made_by(x, "Expand")] for node in readers)
    return all(extent in map(_extent, operands) for operands in others) and not y.is_graph_output()


def _extent(value: ir.Value) -> Shape:
    """Its shape, without the leading ones that broadcasting would add anyway."""
    return tuple(itertools.dropwhile(lambda size: size == 1, facts_of(value).shape or ()))


def _source(nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> str:
    extent = _extent(outputs[0])
    inner = -1 - next((index for index, size in enumerate(reversed(extent)) if size != 1), 0)
    repeated = [len(shape := _extent(x)) < -inner or shape[inner] == 1 for x in inputs]
    names = {value: f"v{index}" for index, value in enumerate([*inputs, *(node.outputs[0] for node in nodes)])}

    def define(value: ir.Value, text: str) -> str:
        return f"{_TYPES[facts_of(value).dtype]} {names[value]} = {text};"

    lines = [define(x, f"t{k}[{'0' if repeated[k] else 'i'}]") for k, x in enumerate(inputs)]
    lines += [define(node.outputs[0], _expression(node, [names[x] for x in _operands(node)])) for node in nodes]
    lines += [f"t{k}[i] = {names[y]};" for k, y in enumerate(outputs, len(inputs))]
    types = [_TYPES[facts_of(value).dtype] for value in (*inputs, *outputs)]
    parameters = ", ".join(f"{own} *restrict t{k}" for k, own in enumerate(types))
    arguments = ", ".join(f"(void *)t[{k}]" for k in range(len(types)))
    interleaved = 4 if any(node.op_type in _FUNCTIONS for node in nodes) else 1  # Their chains are long.
    bits = sum(bit << k for k, bit in enumerate(repeated))
    return f"""
        INLINE void SELF_run(Size n, {parameters}) {{
            #pragma clang loop interleave_count({interleaved})
            for (Size i = 0; i < n; i++) {{ {" ".join(lines)} }}
        }}
        static void SELF_loop(Size n, char **t) {{ SELF_run(n, {arguments}); }}
        static Status SELF(Call *call) {{ return broadcast(call, SELF_loop, {bits}); }}"""
