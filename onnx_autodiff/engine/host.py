"""What runs a graph, as far as stitching must know it."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.control import add_output
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.shapes.facts import Facts, set_facts

_SAVED = "/saved"


class Host:
    """A caller that can take any further output: that of a function, or the user for the main graph."""

    def __init__(self, model: ir.Model, graph: ir.Graph) -> None:
        self.model, self.graph = model, graph

    def is_input(self, value: ir.Value) -> bool:
        """Captures and initializers count as inputs."""
        producer = value.producer()
        return producer is None or producer.graph is not self.graph

    def is_costly(self, value: ir.Value) -> bool:
        """Whether the backward pass can read `value` only by keeping or recomputing it."""
        return not self.is_input(value) and not value.is_graph_output()

    def why_not_saved(self, value: ir.Value) -> str | None:
        """What keeps `value` from being an extra output."""
        return None

    def always_saves(self, value: ir.Value) -> bool:
        return False

    def never_saves(self, value: ir.Value) -> bool:
        return False

    def save(self, value: ir.Value) -> None:
        """Make `value` an output of the graph, and of whatever runs it."""
        add_output(self.graph, value, self.model)


def append_output(node: ir.Node, like: ir.Value, facts: Facts) -> ir.Value:
    node.resize_outputs(len(node.outputs) + 1)
    output = node.outputs[-1]
    output.name = inner_name(like) + _SAVED
    set_facts(output, facts)
    return output


def inner_name(value: ir.Value) -> str:
    """The name of `value`, or of the value in a subgraph that it saves."""
    return name_of(value).removesuffix(_SAVED)


def output_at(node: ir.Node, index: int) -> ir.Value:
    """An output that the source may have left unnamed, because nothing read it."""
    output = node.outputs[index]
    output.name = output.name or f"{node.name}/output_{index}"
    return output
