"""Constants, outputs and names, as the importer needs them."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.edit import copy_value, erase, hold_in_constant, redirect, reroute
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.scopes import all_graphs, all_nodes, captures, defined_in, name_of, walk
from onnx_autodiff.graph.tensors import map_tensors, read, shallow_copy, stored_tensor, tensor_of
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.popart.limits import DEVICE_TYPES, RESERVED
from onnx_autodiff.targets.popart.static import is_overread, is_static, nested_branches, stored

_SMALL = 1024


def drop_empty_inputs(model: ir.Model) -> None:
    """An input with no elements, such as an empty cache of keys, is a constant. PopART cannot be fed one."""
    for value in list(model.graph.inputs):
        facts = facts_of(value)
        if is_static(value) and 0 in (facts.static_shape or ()):
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(np.zeros(facts.static_shape or (), facts.dtype.numpy()), name=value.name)
            model.graph.register_initializer(value)


def plain_constants(model: ir.Model) -> None:
    """Give each Constant a tensor, turn the initializers of bodies into Constants, and store all as raw bytes."""
    for graph in all_graphs(model):
        for node in graph:
            if node.op_type == "Constant" and (tensor := stored_tensor(node.outputs[0])) is not None:
                node.attributes.clear()
                node.attributes.add(ir.AttrTensor("value", tensor))
        for value in list(graph.initializers.values()) if graph is not model.graph else ():
            hold_in_constant(value, tensor_of(value), graph)
    map_tensors(model, shallow_copy)


def compact_constants(model: ir.Model) -> None:
    """Store once what folding has repeated along an axis, such as a tensor of zeros."""

    def expanded(n: Call) -> Tensor | None:
        tensor = stored_tensor(n.output.value)
        if tensor is None or tensor.size <= _SMALL:
            return None
        core = whole = read(tensor)
        for axis in range(whole.ndim):
            first = core.take([0], axis)
            core = first if np.broadcast_to(first, core.shape).tobytes() == core.tobytes() else core
        return None if core is whole or core.shape == whole.shape else op.Expand(constant(core), list(whole.shape))

    rewrite(model, _our_constants(model), "popart", expanded)


def copy_constants_into_branches(model: ir.Model) -> None:
    """A large one stays outside, since it is no setting."""
    for branch in nested_branches(model):
        inside = set(walk(branch))
        for value in captures(branch):
            if (tensor := stored(value)) is not None and (tensor.size <= _SMALL or tensor.dtype not in DEVICE_TYPES):
                hold_in_constant(copy := copy_value(value), shallow_copy(tensor), branch)
                reroute([use for use in value.uses() if use.node in inside], copy)


def hoist_masks(model: ir.Model) -> None:
    """PopART reads four bytes for each element of a Constant of bools, but one for each of an initializer."""
    names = Namespace(model.graph.initializers)
    for node in list(all_nodes(model)):
        if is_overread(node):
            mask = copy_value(node.outputs[0])
            mask.name, mask.const_value = names.claim(name_of(mask)), node.attributes["value"].as_tensor()
            model.graph.register_initializer(mask)
            redirect(node.outputs[0], mask)
            erase(node)


def merge_constants(model: ir.Model) -> None:
    first: dict[Hashable, ir.Value] = {}
    for node in _our_constants(model):
        (value,), tensor = node.outputs, node.attributes["value"].as_tensor()
        kept = first.setdefault((node.graph, tensor.dtype, tensor.shape.numpy(), tensor.tobytes()), value)
        if kept is not value and not value.is_graph_output():
            redirect(value, kept)
            erase(node)


def _our_constants(model: ir.Model) -> list[ir.Node]:
    return [node for node in all_nodes(model) if node.op_type == "Constant" and is_ours(node)]


def separate_outputs(model: ir.Model) -> None:
    """Give an Identity to each output that is a constant, comes from outside its body, or must change its type."""
    for graph in all_graphs(model):
        for position, value in enumerate(list(graph.outputs)):
            producer = value.producer()
            if graph is model.graph and value.is_graph_input():
                continue
            if (
                producer is None
                or producer.graph is not graph
                or producer.op_type in ("ArgMax", "ArgMin", "Constant", "TopK")
            ):
                result = copy_value(value)
                result.const_value, value.name = None, f"{value.name}/stored"
                graph.append(ir.Node("", "Identity", [value], outputs=[result], name=result.name))
                graph.outputs[position] = result


def name_and_declare(model: ir.Model) -> None:
    bodies, interface = Namespace(), {*model.graph.inputs, *model.graph.outputs}
    for graph in all_graphs(model):
        graph.name = bodies.claim(graph.name or "graph")
        for value in defined_in(graph):
            declare(value)
            if value not in interface:
                value.name = RESERVED.sub(lambda match: match[0].replace("_", "-"), name_of(value))
    make_names_unique(model)
