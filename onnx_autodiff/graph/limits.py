"""Limits far above what real models need, so that a small file cannot ask for endless time or memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnx_autodiff.errors import FileError
from onnx_autodiff.graph.scopes import all_graphs, subgraphs

MAX_RANK = 64  # That of numpy.
MAX_COMPUTED_RANK = 32  # A Gather can double a rank, and ONNX's own inference would follow it without end.
MAX_DEPTH = 48  # Subgraphs and function calls inside one another.
MAX_LOOP_DEPTH = 10  # A loop's shapes take several passes over its body, so the work multiplies with each level.
MAX_EXPANDED_NODES, EXPANSION_PER_ITEM = 20_000, 100
MAX_SPARSE_ELEMENTS, SPARSE_ELEMENTS_PER_BYTE = 1 << 22, 1000

_LOOPS = {"Loop", "Scan", "SequenceMap"}


@dataclass(frozen=True)
class _Extent:
    """Of a graph in which every call is replaced by the function's body."""

    nodes: int = 0
    depth: int = 0
    loop_depth: int = 0


def check_sparse(tensors: list[onnx.SparseTensorProto]) -> None:
    elements = sum(abs(math.prod(sparse.dims)) for sparse in tensors)
    limit = MAX_SPARSE_ELEMENTS + SPARSE_ELEMENTS_PER_BYTE * sum(sparse.ByteSize() for sparse in tensors)
    if elements > limit:
        raise FileError(
            f"the model's sparse tensors stand for more than {limit:,} elements, the limit for their size. "
            "Store them as dense initializers."
        )


def check_extent(model: ir.Model, callees_first: list[ir.Function]) -> None:
    known: dict[ir.OperatorIdentifier, _Extent] = {}
    for function in callees_first:
        known[function.identifier()] = _extent(function.graph, known)
    extent = _extent(model.graph, known)
    if extent.depth > MAX_DEPTH:
        raise FileError(
            f"subgraphs and function calls nest {extent.depth} deep, and the limit is {MAX_DEPTH}. "
            "Inline the functions with onnx.inliner."
        )
    if extent.loop_depth > MAX_LOOP_DEPTH:
        raise FileError(f"loops nest {extent.loop_depth} deep, and the limit is {MAX_LOOP_DEPTH}. Merge some of them.")
    written = sum(len(graph) + len(graph.initializers) for graph in all_graphs(model))
    if extent.nodes > (limit := MAX_EXPANDED_NODES + EXPANSION_PER_ITEM * written):
        raise FileError(
            f"the model's functions expand to {extent.nodes:,} nodes, and the limit for its size is {limit:,}. "
            "Inline them with onnx.inliner, or repeat them with a Loop."
        )


def _extent(graph: ir.Graph, known: dict[ir.OperatorIdentifier, _Extent]) -> _Extent:
    nodes, depth, loop_depth = len(graph), 0, 0
    for node in graph:
        callee = known.get(node.op_identifier())
        for inner in [_extent(body, known) for body in subgraphs(node)] + ([callee] if callee else []):
            nodes += inner.nodes
            depth = max(depth, inner.depth + 1)
            loop_depth = max(loop_depth, inner.loop_depth + (node.op_type in _LOOPS))
    return _Extent(nodes, depth, loop_depth)
