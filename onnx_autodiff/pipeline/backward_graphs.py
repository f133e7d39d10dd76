"""Building the backward graph of any one graph of a model, apart from the rest."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff import rules  # noqa: F401 (fills the rule table)
from onnx_autodiff.edits.choose import edit
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.engine import diagnosis
from onnx_autodiff.engine.activity import Activity, expand_active
from onnx_autodiff.engine.backward import Backward, close, create_backward
from onnx_autodiff.engine.branch import BranchHost
from onnx_autodiff.engine.call import complete_calls
from onnx_autodiff.engine.differentiator import Differentiator
from onnx_autodiff.engine.host import Host
from onnx_autodiff.engine.stitch import default_choice, stitch
from onnx_autodiff.engine.tape import LoopHost
from onnx_autodiff.errors import AutodiffWarning, NotDifferentiableError, UsageError, list_names
from onnx_autodiff.graph.edit import copy_function, copy_graph
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.scopes import all_nodes, captures, defined_in, is_used, name_of, operator_name, subgraphs
from onnx_autodiff.options.callees import BackwardGraph, Connection
from onnx_autodiff.options.strategy import Strategy
from onnx_autodiff.options.transforms import Options
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.pipeline.preparation import prepare
from onnx_autodiff.prepare.expand.registry import EXPANSIONS, expand
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.prepare.weights import stored_floats
from onnx_autodiff.program import Program
from onnx_autodiff.rules.custom import bind_rules
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.shapes.infer import mark_variable
from onnx_autodiff.targets.convert import convert


@dataclass(frozen=True)
class Recipe:
    """All that a backward graph was made from. Stitching follows it again, so that no result ever changes."""

    model: ir.Model
    graph: str
    provided: Sequence[str] | None
    required: Sequence[str] | None
    options: Options
    stitches: tuple[tuple[Strategy, Sequence[int] | None], ...] = ()


def follow(recipe: Recipe) -> dict[str, BackwardGraph]:
    """The backward graph that the recipe describes, then those of the graphs that its forward graph runs."""
    program = prepare(edit(recipe.model, recipe.options), recipe.options)
    model = program.model
    bind_rules(model, program.rules)
    host = _host(model, recipe.graph)
    provided = _values(
        host.graph, recipe.provided, [v for v in dict.fromkeys(host.graph.outputs) if facts_of(v).is_float]
    )
    wanted = _values(host.graph, recipe.required, _float_inputs(model, host.graph))
    activity, wanted = _analyse(program, host.graph, provided, wanted, is_required=recipe.required is not None)
    if recipe.provided is None:
        provided = [value for value in provided if value in activity]

    engine = Differentiator(activity, program.strategy)
    with Builder(model, host.graph).active():
        backward = create_backward(
            engine.sweep, host.graph, provided, wanted, is_costly=host.is_costly, or_zeros=wanted
        )
        if not recipe.stitches:
            _warn_of_odd_seeds(backward)
        for strategy, indices in recipe.stitches:
            chosen = (
                default_choice(backward, strategy, host) if indices is None else _at(indices, backward, strategy, host)
            )
            backward = stitch(backward, strategy, host, chosen).backward
    complete_calls(model)
    names = {graph: name for name, graph in named_graphs(model).items()}
    inner = {names[graph]: _publish(choices.backward, program) for graph, choices in engine.choices.items()}
    return {
        recipe.graph: replace(_publish(backward, program), _recipe=recipe),
        **(recipe.options["callees"] or {}),
        **inner,
    }


def named_graphs(model: ir.Model) -> dict[str, ir.Graph]:
    """The main graph is "", a function has its name, and a subgraph is `node/attribute`."""
    found = {"": model.graph, **{function.name: function.graph for function in model.functions.values()}}
    for node in all_nodes(model):
        for attribute in node.attributes.values():
            if attribute.type is ir.AttributeType.GRAPH:
                name = f"{origin_of(node)}/{attribute.name}"
                found[name if name not in found else f"{name}_{len(found)}"] = attribute.as_graph()
    return found


def _host(model: ir.Model, name: str) -> Host:
    graphs = named_graphs(model)
    if name not in graphs:
        raise UsageError(f"the model has no graph '{name}'. Its graphs: {', '.join(map(repr, graphs))}.")
    owner = next((node for node in all_nodes(model) if graphs[name] in subgraphs(node)), None)
    if owner is None:
        return Host(model, graphs[name])
    if operator_name(owner) == "If":
        return BranchHost(model, graphs[name], owner)
    if operator_name(owner) != "Loop":
        # A Scan becomes a Loop, whose body has the same values.
        expand(model, [owner] if operator_name(owner) in EXPANSIONS else [])
        refresh_facts(model)
        if owner.graph is not None:
            raise UsageError(f"'{name}' belongs to {operator_name(owner)}, which is not a known kind of control flow.")
        return _host(model, name)
    return LoopHost(model, owner)


def _values(graph: ir.Graph, names: Sequence[str] | None, default: list[ir.Value]) -> list[ir.Value]:
    known = {name_of(value): value for value in (*captures(graph), *defined_in(graph))}
    for name in names or ():
        if name not in known or not facts_of(known[name]).is_float:
            raise UsageError(
                f"'{name}' is not a float value of this graph. Its inputs and outputs: {_interface(graph)}."
            )
    return default if names is None else [known[name] for name in names]


def _interface(graph: ir.Graph) -> str:
    return list_names(map(name_of, (*graph.inputs, *graph.outputs)))


def _float_inputs(model: ir.Model, graph: ir.Graph) -> list[ir.Value]:
    stored = stored_floats(model)
    outer = [value for value in (*captures(graph), *(stored if graph is model.graph else ())) if not stored.get(value)]
    return [value for value in dict.fromkeys([*graph.inputs, *outer]) if facts_of(value).is_float]


def _analyse(
    program: Program, graph: ir.Graph, provided: list[ir.Value], wanted: list[ir.Value], is_required: bool
) -> tuple[Activity, list[ir.Value]]:
    model = program.model
    for value in Activity(model, graph, wanted, provided).useful.intersection(wanted):
        mark_variable(value)
    refresh_facts(model)
    activity = expand_active(model, graph, wanted, provided, program.rules)
    if is_required:
        lost = [value for value in wanted if value not in activity]
        remedy = "Leave it out of `required`, or provide another gradient"
        if blockers := [*diagnosis.blockers(activity), *(diagnosis.unreached(v, activity, remedy) for v in lost)]:
            raise NotDifferentiableError(blockers)
        return activity, wanted
    # All that can be had, but each gradient whole or not at all.
    wanted = [value for value in wanted if value in activity]
    if blockers := diagnosis.blockers(activity):
        wanted = [value for value in wanted if not Activity(model, graph, [value], provided).blocked_edges()]
        if not wanted:
            raise NotDifferentiableError(blockers)
    return Activity(model, graph, wanted, provided), wanted


def _warn_of_odd_seeds(backward: Backward) -> None:
    for value, seed in zip(backward.provided, backward.graph.inputs):
        if not is_used(seed):
            warnings.warn(f"the gradient provided for '{value.name}' is not needed.", AutodiffWarning, stacklevel=4)
        if not value.is_graph_output():
            warnings.warn(f"'{value.name}' is no output, so no caller has its gradient.", AutodiffWarning, stacklevel=4)


def _at(indices: Sequence[int], backward: Backward, strategy: Strategy, host: Host) -> list[ir.Value]:
    values = dict(enumerate(backward.residuals, start=len(backward.provided)))
    for index in indices:
        if index not in values:
            raise UsageError(
                f"input {index} is not a forward value, so it cannot be stitched. Choose from {list(values)}."
            )
        if host.is_input(values[index]) and not strategy.saves:
            raise UsageError(f"input {index}, '{values[index].name}', is a forward input, which cannot be recomputed.")
        if values[index].is_graph_output() and strategy is Strategy.ADD_FWD_OUTPUTS:
            raise UsageError(f"input {index}, '{values[index].name}', is a forward output already.")
    return [values[index] for index in dict.fromkeys(indices)]


def _publish(backward: Backward, program: Program) -> BackwardGraph:
    graph = copy_graph(backward.graph)
    for output, value in zip(graph.outputs, backward.results):
        output.name = f"{value.name}_grad"
    return BackwardGraph(
        _as_model(graph, program),
        inputs=(
            *(Connection(name_of(value), "gradient") for value in backward.provided),
            *(Connection(name_of(value), "value") for value in backward.residuals),
        ),
        outputs=tuple(Connection(name_of(value), "gradient") for value in backward.results),
        forward=_as_model(copy_graph(backward.forward), program),
    )


def _as_model(graph: ir.Graph, program: Program) -> ir.Model:
    model = program.model
    close(graph)
    graph.name = graph.name or "graph"
    graph.opset_imports.update(model.opset_imports)
    for value in (*graph.inputs, *graph.outputs):
        declare(value, with_names=True)
    functions = [copy_function(function, function.name) for function in model.functions.values()]
    result = ir.Model(graph, ir_version=model.ir_version, functions=functions)
    result.meta.update(model.meta)
    convert(result, program.target)
    return result
