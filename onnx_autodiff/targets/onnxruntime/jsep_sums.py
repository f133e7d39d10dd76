"""Respelling the reductions and contractions of ours that JSEP gets wrong."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence

import onnx_ir as ir

from onnx_autodiff.emit.arrays import count, reshape, shape_of
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Operator, Tensor, op
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.schemas import schema_for, written_opset
from onnx_autodiff.graph.scopes import all_nodes, standard
from onnx_autodiff.graph.traits import REDUCTIONS
from onnx_autodiff.shapes.dims import Dim
from onnx_autodiff.shapes.einsum import ELLIPSIS, format_equation, parse_equation

_SEARCHES = ("ArgMax", "ArgMin")
_FEW_RESULTS = 1024  # Up to here JSEP takes a shader that works for any length.


def avoid_stale_lengths(model: ir.Model) -> None:
    """JSEP writes the reduced lengths into a shader, and then uses it for any node of the same axes and rank."""
    alike: dict[Hashable, dict[ir.Node, tuple[Dim, ...]]] = defaultdict(dict)
    for node in standard(all_nodes(model), *REDUCTIONS, *_SEARCHES):
        n = Call(node, model)
        if (axes := _axes(n)) and (shape := n.inputs[0].shape) and _may_hold_its_lengths(n, axes, written_opset(model)):
            alike[node.op_type, len(shape), n.int("keepdims"), *axes][node] = tuple(shape[axis] for axis in axes)
    for group in alike.values():
        lengths, *others = set(group.values())
        if others or not all(isinstance(length, int) for length in lengths):
            rewrite(model, filter(is_ours, group), "grad", _by_another_kernel)


def _axes(n: Call) -> list[int] | None:
    return [n.int("axis")] if n.node.op_type in _SEARCHES else None if (x := n.optional(1)) is None else x.numbers


def _may_hold_its_lengths(n: Call, axes: list[int], opset: int) -> bool:
    """A reduction does if its axes are an attribute, and as many leading axes give many results."""
    x, schema = n.inputs[0], schema_for(n.node.op_type, opset)
    leading = [size for axis, size in enumerate((x.shape or ())[: len(axes)]) if axis not in axes]
    has_many = math.prod(size if isinstance(size, int) else math.inf for size in leading) > _FEW_RESULTS
    is_prone = n.node.op_type in _SEARCHES or (has_many and schema is not None and "axes" in schema.attributes)
    return is_prone and x.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _by_another_kernel(n: Call) -> Tensor | None:
    x, axes, operator = n.inputs[0], _axes(n) or [], Operator(n.node.op_type)
    if n.node.op_type in _SEARCHES:
        _, index = op.TopK.outputs(2, x, [1], axis=axes[0], largest=int(n.node.op_type == "ArgMax"))
        return None if n.int("select_last_index") else index if n.int("keepdims") else op.Squeeze(index, axes)
    units, from_the_end = list(range(len(axes))), [axis % (x.rank or 1) - (x.rank or 0) for axis in axes]
    return op.Squeeze(operator(op.Unsqueeze(x, units), from_the_end, **n.node.attributes), units)


def summing_one_label(n: Call) -> Tensor | None:
    """JSEP's Einsum multiplies by an operand once for each summed label that it has, be that twice or never."""
    terms, result = parse_equation(n.string("equation"))
    summed = set("".join(terms)) - set(result)
    if not summed or ELLIPSIS in summed or all(len(summed.intersection(term)) == 1 for term in terms):
        return None
    if len(terms) > 2:
        needed = _labels(terms[0] + terms[1], among="".join(terms[2:]) + result)
        first = _einsum(terms[:2], needed, *n.inputs[:2])
        return _einsum([needed, *terms[2:]], result, first, *n.inputs[2:])
    shared = _labels(terms[0], among=summed.intersection(terms[-1])) if len(terms) == 2 else ""
    kept, operands = [_labels(term, among=result) for term in terms], []
    for x, term, outer in zip(n.inputs, terms, kept):
        own = _labels(term, among=summed - set(shared))
        moved = _einsum([term], outer + shared + own, x)
        operands.append(op.ReduceSum(moved, list(range(-len(own), 0)), keepdims=0) if own else moved)
    if len(shared) > 1:
        a, b = (shape_of(x, -len(shared)) for x in operands)
        if a.value is not b.value:  # One may have been broadcast.
            operands = [op.Expand(x, op.Where(a == 1, b, a)) for x in operands]
        operands = [reshape(x, shape_of(x, 0, -len(shared)), count(x, -len(shared))) for x in operands]
    return _einsum([outer + shared[:1] for outer in kept], result, *operands)


def _labels(term: str, among: Container[str]) -> str:
    return "".join(label for label in dict.fromkeys(term) if label in among)


def _einsum(terms: Sequence[str], result: str, *operands: Tensor) -> Tensor:
    return operands[0] if terms == [result] else op.Einsum(*operands, equation=format_equation(terms, result))
