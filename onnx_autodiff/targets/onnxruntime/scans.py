"""Our own Loops as Scans, where they read rows in order. A Scan copies no row, in or out."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, full, scalar
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import build_graph, if_else, inline, placeholder
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.edit import erase, redirect
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import all_nodes, behind, input_of, is_used, made_by, operator_name, standard, subgraphs
from onnx_autodiff.passes.dce import erase_dead_nodes
from onnx_autodiff.shapes.control import makes_every_trip, outer_unknowns
from onnx_autodiff.shapes.dims import Dim
from onnx_autodiff.shapes.facts import Kind, facts_of, is_fixed
from onnx_autodiff.shapes.layout import as_shape


def scan_where_possible(model: ir.Model) -> None:
    loops = standard(all_nodes(model), "Loop")
    rewrite(model, [node for node in loops if is_ours(node) and _is_regular(node)], "scan", _as_scan)


def _is_regular(loop: ir.Node) -> bool:
    """It is innermost, makes every trip, and all its values are tensors that keep their shapes."""
    (body,), unknowns = subgraphs(loop), outer_unknowns(loop)
    if loop.inputs[0] is None or not makes_every_trip(loop) or any(map(subgraphs, body)):
        return False
    passed = [facts_of(value) for value in (*body.inputs[2:], *body.outputs[1:])]
    is_steady = all(facts_of(a).shape == facts_of(b).shape for a, b in zip(body.inputs[2:], body.outputs[1:]))
    return is_steady and all(f.kind is Kind.TENSOR and is_fixed(f.shape, unknowns) for f in passed)


def _as_scan(n: Call) -> list[Tensor] | None:
    body, trips, initial = n.graph("body"), scalar(n.inputs[0]), [Tensor(v) for v in n.node.inputs[2:] if v is not None]
    (length,) = as_shape(trips.facts) or (None,)
    reads = [(node, *found) for node in body if length and (found := _row_read(node, body, length))]
    rows = {node.outputs[0] for node, _, _ in reads}
    relayed = {index for index in range(len(initial)) if behind(body.outputs[1 + index]) in rows}
    if not reads or facts_of(body.inputs[0]).rank or not all(initial[index].facts.is_float for index in relayed):
        return None
    for node, _, _ in reads:
        body.inputs.append(row := placeholder("row", facts_of(node.outputs[0])))
        redirect(node.outputs[0], row)
        erase(node)
    erase_dead_nodes(body)
    scanned = [(table, is_reversed) for _, table, is_reversed in reads]
    counter = [body.inputs[0]] if is_used(body.inputs[0]) else []
    scanned += [(arange(trips), False)] * len(counter)

    def step(*arguments: Tensor) -> list[Tensor]:
        trip = arguments[-1] if counter else constant(0)
        _, *given = inline(body, [trip, constant(True), *arguments[: len(body.inputs) - 2]])
        # OpenVINO would overwrite a row that is carried on as it is. It sees through an Identity, but not a Clip.
        return [op.Clip(x) if index in relayed else x for index, x in enumerate(given)]

    def scan() -> list[Tensor]:
        inputs = [placeholder("scanned", facts_of(value)) for value in (*body.inputs[2:], *counter)]
        return op.Scan.outputs(
            results,
            *initial,
            *(table for table, _ in scanned),
            body=build_graph("body", inputs, step),
            num_scan_inputs=len(scanned),
            scan_input_directions=[is_reversed for _, is_reversed in scanned],
        )

    def no_trips() -> list[Tensor]:
        """onnxruntime's Scan fails on these."""
        sizes = [[0, *(d if isinstance(d, int) else 0 for d in facts_of(v).shape or ())] for v in body.outputs[1:]]
        return [*initial, *(full(shape, 0, y.dtype) for shape, y in list(zip(sizes, results))[len(initial) :])]

    results = [y.facts for y in n.outputs]
    return scan() if isinstance(length, int) else if_else(trips > 0, scan, no_trips, results)


def _row_read(node: ir.Node, body: ir.Graph, length: Dim) -> tuple[Tensor, bool] | None:
    """The captured tensor of which `node` reads a row on each trip, and whether it starts from the last."""
    if operator_name(node) != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return None
    table, index = (Tensor(value) for value in node.inputs if value is not None)
    if table.value.graph is body or not table.shape or table.shape[0] != length:
        return None
    if index.value is body.inputs[0]:
        return table, False
    countdown = made_by(index.value, "Sub")
    if countdown is None or countdown.inputs[1] is not body.inputs[0]:
        return None
    last = facts_of(input_of(countdown))
    return (table, True) if last.rank == 0 and last.items == [length - 1] else None
