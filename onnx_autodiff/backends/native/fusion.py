"""Choosing the elementwise nodes that become one loop, with the Splits before them and the Concat after them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.backends.native.elementwise import (
    COPIES,
    extent,
    fits_in_loop,
    has_expression,
    loop_kernel,
    operands,
)
from onnx_autodiff.backends.native.kernel import MOST_TENSORS, Kernel, is_small
from onnx_autodiff.backends.native.pieces import Piece, joined_pieces, piece_of
from onnx_autodiff.graph.scopes import behind, input_of, made_by, reads
from onnx_autodiff.graph.traits import VIEWS

Readers = Mapping[ir.Value, Sequence[ir.Node]]

_MOST_NODES = 64
_SLOW = ("Where", "Pow")  # Worth a loop even alone. onnxruntime branches on each element, or takes one thread.


def fused(graph: ir.Graph, varying: Container[ir.Value]) -> Iterator[Kernel]:
    """Only values that are `varying` count. The rest are folded, dead, or made by another kernel."""
    readers = defaultdict(list)
    for node in graph:
        for value in reads(node):
            readers[value].append(node)
    for nodes in _groups(graph, varying, readers):
        loaded, stored = _ports(nodes, readers)
        taken = {x: piece_of(x) if all(reader in nodes for reader in readers[x]) else Piece(x) for x in loaded}
        passes = sum(1 + (node.op_type in _SLOW) for node in nodes if node.op_type not in VIEWS)
        if passes + any(piece.axis for piece in taken.values()) > 1:
            yield loop_kernel(nodes, taken, stored)


def _groups(graph: ir.Graph, varying: Container[ir.Value], readers: Readers) -> Iterable[list[ir.Node]]:
    """A node joins the group of its first reader, so nothing needs it before that group's last node runs.

    One without readers joins the next group that shares an operand with it. A Concat can only be the last of a group.
    """
    order = {node: index for index, node in enumerate(graph)}
    groups: dict[ir.Node, list[ir.Node]] = {}  # By their last nodes
    last: dict[ir.Node, ir.Node] = {}
    for node in (node for node in reversed(graph) if _is_fusible(node, varying)):
        homes, is_copy = {last.get(reader, reader) for reader in readers[node.outputs[0]]}, node.op_type in COPIES
        siblings = (last[reader] for x in operands(node) for reader in readers[x] if reader in last)
        group = groups.get(min(homes or siblings, key=order.__getitem__, default=node), [])
        if _can_join(node, group, readers) and (not is_copy or (len(homes) == 1 and _is_free(node, readers))):
            last[node] = group[-1]
            group.insert(0, node)
        elif not is_copy:
            groups[node], last[node] = [node], node
    return groups.values()


def _can_join(node: ir.Node, group: Sequence[ir.Node], readers: Readers) -> bool:
    if not 0 < len(group) < _MOST_NODES or node.op_type == "Concat":
        return False
    computed = input_of(group[0]) if group[0].op_type == "Concat" else group[0].outputs[0]
    fits = sum(map(len, _ports([node, *group], readers))) <= MOST_TENSORS
    return fits and extent(computed) == extent(node.outputs[0])


def _ports(nodes: Sequence[ir.Node], readers: Readers) -> tuple[list[ir.Value], dict[Piece, ir.Value]]:
    """What the loop loads, and what it stores in each place."""
    made = [node.outputs[0] for node in nodes]
    loaded = [x for x in dict.fromkeys(x for node in nodes for x in operands(node)) if x not in made]
    stored = {Piece(y): y for y in made if y.is_graph_output() or any(node not in nodes for node in readers[y])}
    if (concat := nodes[-1]).op_type == "Concat":
        stored.pop(Piece(made[-1]), None)
        stored.update(zip(joined_pieces(concat), operands(concat)))
    return loaded, stored


def _is_fusible(node: ir.Node, varying: Container[ir.Value]) -> bool:
    if node.domain or len(node.outputs) != 1 or not 0 < len(node.inputs) <= MOST_TENSORS // 2 or None in node.inputs:
        return False
    if (y := node.outputs[0]) not in varying or not all(map(fits_in_loop, (*operands(node), y))) or is_small(y):
        return False
    # onnxruntime itself fuses what follows a frozen convolution, in a layout of its own.
    sources = (made_by(behind(x, ("BatchNormalization",)), "Conv") for x in operands(node))
    if any(conv and conv.outputs[0] in varying and input_of(conv, 1).is_initializer() for conv in sources):
        return False
    return bool(joined_pieces(node)) if node.op_type == "Concat" else has_expression(node)


def _is_free(copy: ir.Node, readers: Readers) -> bool:
    """Whether the loop can read the input of a view or an Expand in its place."""
    (y,) = copy.outputs
    if copy.op_type != "Expand":
        return extent(input_of(copy)) == extent(y) and not y.is_graph_output()
    others = ([x for x in operands(node) if not made_by(x, "Expand")] for node in readers[y])
    return all(extent(y) in map(extent, own) for own in others) and not y.is_graph_output()
