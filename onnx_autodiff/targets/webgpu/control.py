"""Doing without control flow, whose conditions and carried values pass through the host."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import flat, shape_of
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import inline
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.marks import HARMLESS, is_ours
from onnx_autodiff.graph.scopes import all_nodes, graphs_in, input_of, outermost, standard, walk
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.passes.identities import remove_identities
from onnx_autodiff.shapes.control import makes_every_trip
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.targets.webgpu.uploads import hidden

_MOVED = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32)
_MOST_UNROLLED = 20_000  # Nodes, for one Loop


def select_updates(model: ir.Model) -> None:
    """Compute a step's update whether or not it is applied, so that the host need not wait to learn which."""
    while updates := [node for node in model.graph if HARMLESS in node.meta]:
        rewrite(model, updates, "select", _both_branches)


def _both_branches(n: Call) -> list[Tensor]:
    changed, kept = (inline(n.graph(branch), []) for branch in ("then_branch", "else_branch"))
    return [op.Where(n.inputs[0], new, old) for new, old in zip(changed, kept)]


def guard_tests_of_finiteness(model: ir.Model) -> None:
    """A shader's compiler may assume that there is no NaN, and so answer `x < y` either way for one.

    It answers `y < x` the same way, so `x < inf` and not `inf < x` is false for a NaN on any GPU.
    """
    tests = [node for node in standard(model.graph, "Less") if is_ours(node) and _is_infinity(node.inputs[1])]
    rewrite(model, tests, "finite", lambda n: (n.inputs[0] < n.inputs[1]) & ~(n.inputs[1] < n.inputs[0]))


def _is_infinity(value: ir.Value | None) -> bool:
    return value is not None and facts_of(value).numbers == [math.inf]


def wait_on_device(n: Call) -> Tensor:
    """`x`, joined with an empty slice of the other. The default target's barrier would copy that slice to the host."""
    x, earlier = n.inputs
    if earlier.value.producer() is None and stored_tensor(x.value) is None:
        return x
    if not (x.facts.is_float and earlier.facts.is_float):
        return hidden(x)  # Stored integers, whose unpacking must not be folded
    nothing = op.Slice.outputs([earlier.facts.shaped(None)], flat(earlier), [0], [0])[0].cast(x.dtype)
    return _viewed_like(op.Concat(flat(x), nothing, axis=0), x)


def unroll_loops(model: ir.Model) -> None:
    """Those whose number of trips is known. No provider has a Loop, so the host gets all that each trip returns."""
    seen: set[ir.Node] = set()
    while loops := outermost(node for node in standard(all_nodes(model), "Loop") if node not in seen):
        seen.update(loops)
        rewrite(model, loops, "trip", _unrolled)


def _unrolled(n: Call) -> list[Tensor] | None:
    body, trips = n.graph("body"), n.node.inputs[0] and n.inputs[0].numbers
    if not trips or not 0 < trips[0] * len(list(walk(body))) <= _MOST_UNROLLED or not makes_every_trip(n.node):
        return None
    (counter, going), rows = map(Tensor, body.inputs[:2]), []
    carries = [Tensor(value) for value in n.node.inputs[2:] if value is not None]
    for trip in range(trips[0]):
        controls = [constant(np.full([1] * (x.rank or 0), fill)) for x, fill in ((counter, trip), (going, True))]
        _, *results = inline(body, [*controls, *carries])
        carries = results[: len(carries)]
        rows.append([op.Unsqueeze(row, [0]) for row in results[len(carries) :]])
    return [*carries, *(op.Concat(*stack, axis=0) for stack in zip(*rows))]


def copy_on_device(model: ir.Model) -> None:
    """JSEP has no Identity. onnxruntime removes one that gives a result only if nothing else reads its input."""
    remove_identities(model)
    graphs = [model.graph, *graphs_in(standard(all_nodes(model), "If"))]
    for graph in graphs:
        builder = Builder(model, graph)
        for node in standard(graph, "Identity"):
            x = Tensor(input_of(node))
            if node.outputs[0].is_graph_output() and x.dtype in _MOVED and x.facts.kind is Kind.TENSOR:
                with builder.working_for(node, "device", before=node):
                    node.replace_input_with(0, _viewed_like(x, x).value)


def _viewed_like(x: Tensor, like: Tensor) -> Tensor:
    return op.Reshape.outputs([like.facts.without_content()], x, shape_of(like), allowzero=1)[0]
