"""Gradients that are mostly zeros, built without a full-size tensor of zeros for each."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    add_up,
    along,
    arange,
    count,
    dim,
    expand,
    flat,
    full,
    reshape,
    same_shape,
    shape_of,
    vector,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.graph.scopes import all_nodes, only_reader, operator_name
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.primitives.scatter import add_rows
from onnx_autodiff.shapes.facts import facts_of

_SCATTER_ADD, _UNSLICE = f"{PRIVATE_DOMAIN}.ScatterAdd", f"{PRIVATE_DOMAIN}.Unslice"
_LARGE_TABLE = 2048  # Rows


@dataclass(frozen=True)
class _Piece:
    """The part of a term that is not zero."""

    term: Tensor
    content: Tensor
    axis: int
    start: int
    stop: int


def join_sparse_terms(model: ir.Model) -> None:
    def scatters() -> list[ir.Node]:
        return [node for node in all_nodes(model) if operator_name(node) in (_SCATTER_ADD, _UNSLICE)]

    found = scatters()
    if sums := _whole_sums(found):
        rewrite(model, [node for node in all_nodes(model) if node in sums], "grad", lambda n: _joined(n, model))
        erase_dead_code(model)
        found = scatters()
    rewrite(model, [node for node in found if operator_name(node) == _SCATTER_ADD], "grad", _table_by_lookup)


def _whole_sums(terms: list[ir.Node]) -> set[ir.Node]:
    """The last node of each sum that one of these is a term of."""
    sums: set[ir.Node] = set()
    for node in terms:
        while _is_only_added(node.outputs[0]) and (node := node.outputs[0].consumers()[0]) not in sums:
            sums.add(node)
    return {node for node in sums if not _is_only_added(node.outputs[0])}


def _is_only_added(value: ir.Value) -> bool:
    return (reader := only_reader(value)) is not None and _is_our_sum(reader)


def _joined(n: Call, model: ir.Model) -> Tensor:
    terms, pending = [], [x.value for x in n.inputs]
    while pending:
        node = (term := pending.pop()).producer()
        if node is not None and _is_only_added(term) and _is_our_sum(node):
            pending += filter(None, node.inputs)
        else:
            terms.append(term)
    calls = {term: Call(node, model) for term in terms if (node := term.producer()) and _is_only_added(term)}
    by_axis = defaultdict(list)
    for piece in filter(None, map(_piece, calls.values())):
        by_axis[piece.axis].append(piece)
    for pieces in by_axis.values():
        if (whole := _concatenated(sorted(pieces, key=lambda piece: piece.start))) is not None:
            joined = {piece.term.value for piece in pieces}
            terms = [*(term for term in terms if term not in joined), whole.value]
    rows = {t: call for t, call in calls.items() if operator_name(call.node) == _SCATTER_ADD}
    rows = {t: rows[t] for t in terms if t in rows and facts_of(t).dtype.itemsize > 2}
    dense = [term for term in terms if term not in rows] or [rows.popitem()[0]]
    return functools.reduce(_add_rows, rows.values(), add_up(map(Tensor, dense)))


def _is_our_sum(node: ir.Node) -> bool:
    is_sum = operator_name(node) == "Add" and is_ours(node)
    return is_sum and all(x is not None and same_shape(Tensor(x), Tensor(node.outputs[0])) for x in node.inputs)


def _piece(n: Call) -> _Piece | None:
    if operator_name(n.node) == _SCATTER_ADD and n.inputs[1].rank == 0 and (index := n.inputs[1].numbers):
        axis, cut = n.int("axis"), slice(index[0], index[0] + 1 or None)
        content = op.Unsqueeze(n.inputs[0], [axis])
    elif operator_name(n.node) == _UNSLICE:
        content, *bounds, _ = n.inputs
        match [bound.numbers for bound in bounds]:
            case [[start], [stop], [axis], [1]]:
                cut = slice(start, stop)
            case _:
                return None
    else:
        return None
    shape = n.output.shape or ()
    if not isinstance(size := shape[axis], int) or not (covered := range(size)[cut]):
        return None
    return _Piece(n.output, content, axis % len(shape), covered.start, covered.stop)


def _concatenated(pieces: list[_Piece]) -> Tensor | None:
    if len(pieces) < 2 or any(a.stop > b.start for a, b in itertools.pairwise(pieces)):
        return None
    axis, some, parts, reached = pieces[0].axis, pieces[0].content, [], 0

    def zeros(length: int) -> list[Tensor]:
        return (
            [full(vector(shape_of(some, 0, axis), length, shape_of(some, axis + 1)), 0, some.dtype)] if length else []
        )

    for piece in pieces:
        parts += [*zeros(piece.start - reached), piece.content]
        reached = piece.stop
    size = (pieces[0].term.shape or ())[axis]
    assert isinstance(size, int)
    return op.Concat.outputs([pieces[0].term.facts], *parts, *zeros(size - reached), axis=axis)[0]


def _add_rows(total: Tensor, scatter: Call) -> Tensor:
    """So a tied embedding's two gradients share one buffer."""
    (updates, indices, _), axis = scatter.inputs, scatter.int("axis") % (total.rank or 1)
    rows = reshape(updates, shape_of(total, 0, axis), count(indices), shape_of(total, axis + 1))
    return op.ScatterElements(total, expand(along(indices, axis, rows), rows), rows, axis=axis, reduction="add")


def _table_by_lookup(n: Call) -> Tensor | None:
    """Sum into one row for each token, and then write the table in a single pass, by looking each of its rows up."""
    (updates, indices, sizes), shape = n.inputs, n.output.facts.static_shape
    if shape is None or len(shape) != 2 or n.int("axis") % 2 or shape[0] < _LARGE_TABLE or not indices.rank:
        return None
    tokens = flat(indices)
    numbers = arange(dim(tokens, 0)) + 1  # Row 0 stays zero.
    slots = op.ScatterElements(full(shape[0], 0, ir.DataType.INT64), tokens, numbers)  # Any repeat may win.
    rows = reshape(updates, dim(tokens, 0), shape[1])
    return op.Gather(add_rows(vector(dim(tokens, 0) + 1, sizes[1:]), op.Gather(slots, tokens), rows, 0), slots)
