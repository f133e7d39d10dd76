"""The loop for a group of elementwise nodes. Its arithmetic rounds exactly as theirs does."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.backends.native.formulas import TYPES, formula, is_square, literal
from onnx_autodiff.backends.native.kernel import Kernel, has_port
from onnx_autodiff.backends.native.pieces import Piece
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.graph.traits import VIEWS
from onnx_autodiff.shapes.facts import Shape, facts_of

COPIES = VIEWS | {"Expand"}

_TYPES = {dtype: TYPES[dtype] for dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BOOL)}
_FUNCTIONS = ("Exp", "Sigmoid", "Tanh", "Erf")  # In elementwise.c


def loop_kernel(nodes: Sequence[ir.Node], taken: Mapping[ir.Value, Piece], stored: Mapping[Piece, ir.Value]) -> Kernel:
    """Each operand is `taken` from its piece, and each result is `stored` in one. That is all that a Concat does."""
    steps, shape = [node for node in nodes if node.op_type != "Concat"], extent(next(iter(stored.values())))
    inner = -1 - next((index for index, size in enumerate(reversed(shape)) if size != 1), 0)
    repeated = [len(own := extent(x)) < -inner or own[inner] == 1 for x in taken]
    names = {value: f"v{index}" for index, value in enumerate([*taken, *(node.outputs[0] for node in steps)])}

    def define(value: ir.Value, text: str) -> str:
        return f"{_TYPES[facts_of(value).dtype]} {names[value]} = {text};"

    lines = [define(x, f"t{k}[{'0' if repeated[k] else 'i'}]") for k, x in enumerate(taken)]
    lines += [define(node.outputs[0], _expression(node, [names[x] for x in operands(node)])) for node in steps]
    lines += [f"t{k}[i] = {names[y]};" for k, y in enumerate(stored.values(), len(taken))]
    types = [_TYPES[facts_of(value).dtype] for value in (*taken, *stored.values())]
    parameters = ", ".join(f"{own} *restrict t{k}" for k, own in enumerate(types))
    arguments = ", ".join(f"(void *)t[{k}]" for k in range(len(types)))
    interleaved = 4 if any(node.op_type in _FUNCTIONS for node in nodes) else 1  # Their chains are long.
    inputs, outputs = (list(dict.fromkeys(piece.value for piece in own)) for own in (taken.values(), stored))
    pieces = ", ".join(
        f"{{{[*inputs, *outputs].index(value)}, {is_repeated:d}, {axis}, {start}, {size}}}"
        for (value, axis, start, size), is_repeated in zip([*taken.values(), *stored], repeated + [False] * len(stored))
    )
    source = f"""
        INLINE void SELF_run(Size n, {parameters}) {{
            #pragma clang loop interleave_count({interleaved})
            for (Size i = 0; i < n; i++) {{ {" ".join(lines)} }}
        }}
        static void SELF_loop(Size n, char **t) {{ SELF_run(n, {arguments}); }}
        static const Piece SELF_pieces[] = {{{pieces}}};
        static Status SELF(Call *call) {{ return broadcast(call, SELF_loop, SELF_pieces, {len(types)}); }}"""
    return Kernel("elementwise", nodes, inputs, outputs, source)


def operands(node: ir.Node) -> list[ir.Value]:
    return [x for x in node.inputs[: 1 if node.op_type in COPIES or is_square(node) else None] if x is not None]


def extent(value: ir.Value) -> Shape:
    """Its shape, without the leading ones that broadcasting would add anyway."""
    return tuple(itertools.dropwhile(lambda size: size == 1, facts_of(value).shape or ()))


def fits_in_loop(value: ir.Value) -> bool:
    return has_port(value) and facts_of(value).dtype in _TYPES


def has_expression(node: ir.Node) -> bool:
    if node.op_type in (*_FUNCTIONS, "HardSigmoid"):
        return facts_of(node.outputs[0]).dtype == ir.DataType.FLOAT
    try:
        return node.op_type != "Mod" and bool(_expression(node, ["x"] * len(operands(node))))
    except Unsupported:
        return False


def _expression(node: ir.Node, terms: Sequence[str]) -> str:
    dtype, operator = facts_of(operands(node)[-1]).dtype, operator_name(node)
    if is_square(node):
        return formula("Mul", [*terms] * 2, dtype)
    if operator in _FUNCTIONS:
        return f"{operator}({terms[0]})"
    if operator == "HardSigmoid":
        slope, offset = (literal(node.attributes.get_float(*pair)) for pair in (("alpha", 0.2), ("beta", 0.5)))
        return f"clamped({terms[0]} * (float)({slope}) + (float)({offset}), 0, 1)"
    return terms[0] if operator in COPIES else formula(operator, terms, dtype)
