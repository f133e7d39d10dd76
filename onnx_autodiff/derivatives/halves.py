"""Cutting a gradient model in two: a forward model that hands over what it must, and a backward model that takes it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.patch import Patch
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.edit import copy_model, copy_nodes, copy_value
from onnx_autodiff.graph.manifest import Port, Role
from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.randomness import is_random
from onnx_autodiff.graph.scopes import (
    defined_in,
    downstream,
    is_used,
    name_of,
    upstream,
    value_names,
    values_by_name,
)
from onnx_autodiff.graph.traits import SHAPE_READERS, VIEWS
from onnx_autodiff.options.strategy import Strategy
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.shapes.decisive import decisive_values
from onnx_autodiff.shapes.facts import Facts, Kind, facts_of, set_facts, unknown_shape

FORWARD, BACKWARD, HALF = "forward", "backward", "half"


def halves_of(whole: ir.Model, *, shares_inputs: bool = False) -> tuple[ir.Model, ir.Model]:
    """Both take the weights that are inputs. With `shares_inputs`, that goes for the other inputs too."""
    record, forward, backward = manifest.read(whole)[-1], copy_model(whole), copy_model(whole)
    seeds, gradients = ({*record.ports(role).values()} for role in (Role.SEED, Role.GRADIENT))
    handed = _handed_over(whole, seeds, gradients, Strategy(record.options["stitch"]), shares_inputs=shares_inputs)
    forward.graph.outputs[:] = [value for value in forward.graph.outputs if value.name not in gradients]
    backward.graph.outputs[:] = [value for value in backward.graph.outputs if value.name in gradients]
    names, first, second = value_names(whole.graph), values_by_name(forward.graph), values_by_name(backward.graph)
    ports = [
        Port(name, Role.SAVED, name_of(value))
        for value in handed
        for name in _hand_over(first[name_of(value)], second[name_of(value)], forward, backward, names)
    ]
    for half in (forward, backward):
        erase_dead_code(half)
        state.inherit(half, whole if half is forward else None)
    forward.graph.inputs[:] = [value for value in forward.graph.inputs if value.name not in seeds]
    backward.graph.inputs[:] = [value for value in backward.graph.inputs if is_used(value) or value.name in seeds]
    erase_dead_code(backward)
    _record(forward, replace(record, outputs=(*record.outputs, *ports)), FORWARD)
    _record(backward, replace(record, inputs=(*record.inputs, *ports)), BACKWARD)
    return forward, backward


def _handed_over(
    whole: ir.Model, seeds: Container[str], gradients: Container[str], strategy: Strategy, *, shares_inputs: bool
) -> list[ir.Value]:
    """The backward model computes all else that it needs, such as what follows from the weights alone."""
    graph = whole.graph
    later = downstream((value for value in graph.inputs if value.name in seeds), graph)
    fed = [value for value in graph.inputs if state.is_data(value, whole) or value.is_initializer()]
    varying = downstream([*fed, *(y for node in graph if is_random(node, whole) for y in node.outputs)], graph) - later
    outputs = [value for value in graph.outputs if value.name not in gradients]
    needed, decisive = {value.producer() for value in upstream(outputs)}, decisive_values(graph, whole)

    def is_handed(value: ir.Value) -> bool:
        if value not in varying or (node := value.producer()) is None:
            return value in varying and not shares_inputs
        if is_random(node, whole) or (strategy.saves and node.op_type in SHAPE_READERS):
            return True
        if strategy is Strategy.RECOMPUTE_ALL_NON_INPUTS or node not in needed:
            return False
        return any(y in decisive for y in node.outputs) or (strategy.saves and node.op_type not in VIEWS)

    results = (value for value in graph.outputs if value.name in gradients)
    read = upstream(results, is_handed)
    return [value for value in defined_in(graph) if value in read and is_handed(value)]


def _hand_over(made: ir.Value, taken: ir.Value, forward: ir.Model, backward: ir.Model, names: Namespace) -> list[str]:
    """An input must declare its rank, so a tensor without a known one goes as its elements and its sizes."""
    facts, emit, restore = facts_of(made), Patch(names, f"{made.name}/saved"), Patch(names, f"{made.name}/restored")
    parts = {made: facts}
    if facts.kind is Kind.TENSOR and facts.rank is None:
        elements, sizes = emit("Reshape", made, emit.constant([-1], np.int64)), emit("Shape", made)
        parts = {elements: facts.shaped(unknown_shape(1)), sizes: Facts(ir.DataType.INT64, unknown_shape(1))}
    elif made.is_graph_input() or made.is_graph_output():
        parts = {emit("Identity", made): facts}
    forward.graph.extend(emit.nodes)
    for part, known in parts.items():
        set_facts(part, known)
        declare(part, with_names=True)
    forward.graph.outputs.extend(parts)
    backward.graph.inputs.extend(inputs := [ir.Value(name=x.name, type=x.type, shape=x.shape) for x in parts])
    literal = {"allowzero": 1} if backward.opset_imports[""] >= 14 else {}
    taken.replace_all_uses_with(inputs[0] if len(inputs) == 1 else restore("Reshape", *inputs, **literal))
    backward.graph.insert_before(backward.graph[0], restore.nodes)
    return list(map(name_of, parts))


def _record(half: ir.Model, record: manifest.Transform, which: str) -> None:
    fed, given = (set(map(name_of, values)) for values in (half.graph.inputs, half.graph.outputs))
    inputs, outputs = (
        [p for p in ports if p.name in own] for ports, own in ((record.inputs, fed), (record.outputs, given))
    )
    manifest.replace_last(
        half, replace(record, inputs=(*inputs,), outputs=(*outputs,), options=record.options | {HALF: which})
    )


def rejoined(forward: ir.Model, backward: ir.Model) -> ir.Model:
    """One gradient model again, in which the second reads what the first gives by the same name."""
    first, second = (manifest.last(half) for half in (forward, backward))
    if (
        not first
        or not second
        or (first.options.get(HALF), second.options) != (FORWARD, first.options | {HALF: BACKWARD})
    ):
        raise UsageError("these are not the two models of one run of vjp. Give the forward one, then the backward one.")
    whole, saved = copy_model(forward), {port.name for port in first.outputs if port.role is Role.SAVED}
    graph, given = whole.graph, {value.name: value for value in (*whole.graph.inputs, *whole.graph.outputs)}
    copies = {value: given.get(value.name) or copy_value(value) for value in backward.graph.inputs}
    graph.inputs.extend(value for value in copies.values() if value.name not in given)
    names = value_names(graph)
    for value in (value for value in backward.graph.initializers.values() if value not in copies):
        copies[value] = copy_value(value)
        copies[value].name = names.claim(name_of(value))
        graph.register_initializer(copies[value])
    graph.extend(copy_nodes(backward.graph, copies))
    graph.outputs[:] = [
        *(y for y in graph.outputs if y.name not in saved),
        *map(copies.__getitem__, backward.graph.outputs),
    ]
    whole.functions.update(copy_model(backward).functions)
    whole.opset_imports.update(backward.opset_imports)
    make_names_unique(whole)
    ports = [
        {p: None for p in own if p.role is not Role.SAVED}
        for own in (first.inputs + second.inputs, first.outputs + second.outputs)
    ]
    manifest.replace_last(whole, replace(first, inputs=(*ports[0],), outputs=(*ports[1],)))
    return whole


def files_for_halves(path: Path) -> tuple[Path, Path]:
    """`path` is either of them, or the name that both are made from."""
    stem = path.name.removesuffix(".onnx").removesuffix(f".{FORWARD}").removesuffix(f".{BACKWARD}")
    return path.with_name(f"{stem}.{FORWARD}.onnx"), path.with_name(f"{stem}.{BACKWARD}.onnx")
