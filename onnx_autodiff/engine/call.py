"""The gradient of a call is a call of the function's backward function."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.backward import Backward
from onnx_autodiff.engine.cotangents import cotangent_facts
from onnx_autodiff.engine.differentiator import CALL, WIRINGS, Differentiator
from onnx_autodiff.engine.host import Host, append_output, output_at
from onnx_autodiff.engine.sweep import Contributions
from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.scopes import all_nodes
from onnx_autodiff.rules.registry import Grads
from onnx_autodiff.shapes.dims import Symbolic, fresh
from onnx_autodiff.shapes.facts import RAGGED, Kind, facts_of


def wire_call(engine: Differentiator, node: ir.Node, incoming: Grads) -> Contributions:
    function = engine.model.functions[node.op_identifier()]
    seeds = {index: g for index, g in enumerate(incoming) if g is not None}
    # An output that gets no gradient is left out, since zeros in its place could meet an infinite slope.
    key = (function.identifier(), *seeds)
    if key not in engine.backward_functions:
        engine.backward_functions[key] = _backward_function(engine, function, list(seeds))
    backward, callee = engine.backward_functions[key]
    if not backward.results:
        return []

    _complete(node, function)
    at_site = {inner: output_at(node, index) for index, inner in enumerate(function.outputs)}
    at_site |= {inner: outer for inner, outer in zip(function.inputs, node.inputs) if outer is not None}
    arguments = [at_site[value] for value in backward.results]
    grads = current_builder().emit(
        callee.name,
        [*(g.value for g in seeds.values()), *(at_site[value] for value in backward.residuals)],
        domain=callee.domain,
        outputs=[cotangent_facts(facts_of(value)) for value in arguments],
    )
    return [(value, Tensor(g)) for value, g in zip(arguments, grads) if value in engine.activity]


def complete_calls(model: ir.Model) -> None:
    """Give every call the outputs that its function has gained."""
    for node in all_nodes(model) if model.functions else ():
        if (function := model.functions.get(node.op_identifier())) is not None:
            _complete(node, function)


def _backward_function(
    engine: Differentiator, function: ir.Function, seeded: list[int]
) -> tuple[Backward, ir.Function]:
    model, wanted = engine.model, [value for value in function.inputs if value in engine.activity]
    backward = engine.stitched_backward(Host(model, function.graph), [function.outputs[i] for i in seeded], wanted)
    name = Namespace(other.name for other in model.functions.values()).claim(f"{function.name}_grad")
    backward.graph.opset_imports.update(model.opset_imports)
    callee = ir.Function(function.domain, name, graph=backward.graph, attributes=[])
    model.functions[callee.identifier()] = callee
    return backward, callee


def _complete(node: ir.Node, function: ir.Function) -> None:
    """The function's symbols hold at all its calls, so at this one each stands for the argument's own size."""
    pairs = [(facts_of(inner), facts_of(outer)) for inner, outer in zip(function.inputs, node.inputs) if outer]
    sizes = {a: b for f, g in pairs if f.kind is Kind.TENSOR for a, b in zip(f.shape or (), g.shape or ())}
    for value in function.outputs[len(node.outputs) :]:
        facts = facts_of(value)
        shape = facts.shape and tuple(
            sizes.get(d) or (fresh() if facts.kind is Kind.TENSOR else RAGGED) if isinstance(d, Symbolic) else d
            for d in facts.shape
        )
        append_output(node, value, replace(facts, shape=shape, content=None))


WIRINGS[CALL] = wire_call
