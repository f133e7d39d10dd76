"""Walking graphs that nest. A subgraph may read, or *capture*, any value of the graphs around it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.names import Namespace
from onnx_autodiff.graph.walks import closure

MAIN_GRAPH = "the main graph"
CONTROL_FLOW = frozenset(["If", "Loop", "Scan", "SequenceMap"])

_HOLDING_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def operator_name(node: ir.Node) -> str:
    """`Relu` for a standard operator, `com.microsoft.Gelu` for any other."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def input_of(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the node cannot lack."""
    value = node.inputs[index]
    assert value is not None, f"{node.name} lacks input {index}"
    return value


def producer_of(value: ir.Value) -> ir.Node:
    """For a value that is known to be computed."""
    node = value.producer()
    assert node is not None, f"no node makes {value.name}"
    return node


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The producer of `value`, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if node is not None and operator_name(node) in operators else None


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type in _HOLDING_GRAPHS and attribute.value is not None:
            found += [attribute.value] if attribute.type is ir.AttributeType.GRAPH else attribute.value
    return found


def nested(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph` and every graph inside it, outermost first."""
    yield graph
    for subgraph in graphs_in(graph):
        yield from nested(subgraph)


def walk(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Each node, followed by the nodes inside it."""
    for node in nodes:
        yield node
        for attribute in node.attributes.data.values():  # Few hold graphs, and walks are a tenth of a command's time.
            if attribute.type in _HOLDING_GRAPHS:
                yield from walk(itertools.chain(*subgraphs(node)))
                break


def run_by(node: ir.Node, model: ir.Model) -> Iterator[ir.Node]:
    """`node`, and the nodes of the subgraphs and functions that it runs, at any depth."""
    pending, seen = list(walk([node])), set()
    while pending:
        yield (inner := pending.pop())
        if (key := inner.op_identifier()) in model.functions and key not in seen:
            seen.add(key)
            pending += walk(model.functions[key])


def roots(model: ir.Model) -> list[ir.Graph]:
    """The graphs that capture nothing: the main one and each function's body."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    return [graph for root in roots(model) for graph in nested(root)]


def graphs_in(nodes: Iterable[ir.Node]) -> list[ir.Graph]:
    """The subgraphs of these nodes themselves."""
    return [graph for node in nodes if node.attributes.data for graph in subgraphs(node)]


def all_nodes(model: ir.Model) -> list[ir.Node]:
    return list(walk(itertools.chain(*roots(model))))


def standard(nodes: Iterable[ir.Node], *op_types: str) -> list[ir.Node]:
    """The nodes that are one of these standard operators."""
    return [node for node in nodes if node.op_type in op_types and not node.domain]


def defined_in(graph: ir.Graph) -> list[ir.Value]:
    """The values of this graph itself, in order of definition."""
    results = [value for node in graph for value in node.outputs if value.name != ""]
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *results]))


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(value): value for value in defined_in(graph)}


def value_names(graph: ir.Graph) -> Namespace:
    """For naming new values apart from those of `graph` and of the graphs inside it."""
    return Namespace(name_of(value) for inner in nested(graph) for value in defined_in(inner))


def required_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Those that have no initializer as their default."""
    return [value for value in graph.inputs if not value.is_initializer()]


def captures(graph: ir.Graph) -> list[ir.Value]:
    """The outer values that `graph` reads, in order of first use."""
    own = set(defined_in(graph))
    used = [*(value for node in graph for value in reads(node)), *graph.outputs]
    return [value for value in dict.fromkeys(used) if value not in own]


def reads(node: ir.Node) -> list[ir.Value]:
    """All that a node depends on: its inputs, and what its subgraphs capture."""
    values = list(filter(None, node.inputs))
    for subgraph in subgraphs(node):
        values += captures(subgraph)
    return values


def sources_of(value: ir.Value) -> list[ir.Value]:
    """What `value` is computed from."""
    return reads(node) if (node := value.producer()) else []


def upstream(values: Iterable[ir.Value], is_given: Callable[[ir.Value], bool] | None = None) -> dict[ir.Value, None]:
    """`values` and all that they are computed from, back to those that are given."""
    seen: set[ir.Node] = set()

    def new_sources(value: ir.Value) -> list[ir.Value]:
        if (node := value.producer()) is None or node in seen or (is_given and is_given(value)):
            return []
        seen.add(node)  # An If may have thousands of outputs, and reading it walks its branches.
        return reads(node)

    return closure(values, new_sources)


def downstream(values: Iterable[ir.Value], nodes: Iterable[ir.Node]) -> set[ir.Value]:
    """`values`, and all that these nodes, which are in order, compute from them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def places(model: ir.Model) -> dict[ir.Graph, str]:
    """Where each graph lies, in words for a message."""
    found = places_within(model.graph, MAIN_GRAPH)
    for function in model.functions.values():
        found |= places_within(function.graph, f"function '{function.name}'")
    return found


def places_within(graph: ir.Graph, place: str) -> dict[ir.Graph, str]:
    found = {graph: place}
    outer = "" if place == MAIN_GRAPH else f" in {place}"
    for node in graph:
        for attribute in node.attributes.data.values():
            if attribute.type is ir.AttributeType.GRAPH and attribute.value is not None:
                found |= places_within(
                    attribute.value, f"{attribute.name} of {node.op_type} '{origin_of(node)}'{outer}"
                )
    return found


def behind(
    value: ir.Value, operators: Container[str] = ("Identity",), only: Callable[[ir.Node], bool] | None = None
) -> ir.Value:
    """The value that these operators have made `value` from, as their first input. `only` says which nodes count."""
    while (node := value.producer()) is not None and operator_name(node) in operators and node.inputs[0] is not None:
        if only is not None and not only(node):
            break
        value = node.inputs[0]
    return value


def only_reader(value: ir.Value, *operators: str) -> ir.Node | None:
    """The node that alone uses `value`, once and in the same graph. It must be one of the `operators`, if any."""
    if len(value.uses()) != 1 or value.is_graph_output():
        return None
    (node,) = value.consumers()
    return node if node.graph is value.graph and (not operators or operator_name(node) in operators) else None


def outermost(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Those that lie inside no other of them. Rewriting a node copies its subgraphs, so the rest must wait."""
    nodes = list(nodes)
    inside = {inner for graph in graphs_in(nodes) for inner in walk(graph)}
    return [node for node in nodes if node not in inside]


def final_uses(
    value: ir.Value, model: ir.Model, through: Container[str] = ("Identity", "Cast", "Reshape")
) -> list[tuple[ir.Node, int]]:
    """The nodes that compute with `value`, and at which input, seen through calls and the first input of `through`."""

    def handed_on(node: ir.Node, index: int) -> Sequence[ir.Value]:
        if (callee := model.functions.get(node.op_identifier())) is not None:
            return callee.inputs[index : index + 1]
        return node.outputs if index == 0 and operator_name(node) in through else ()

    forms = closure([value], lambda form: (other for use in form.uses() for other in handed_on(*use)))
    return [(node, index) for form in forms for node, index in form.uses() if not handed_on(node, index)]


def in_order_of_use(graph: ir.Graph, values: Iterable[ir.Value]) -> list[ir.Value]:
    values = list(values)
    first_use, unseen = dict.fromkeys(values, 0), set(values)
    for position, node in enumerate(itertools.takewhile(lambda _: unseen, graph)):
        for value in unseen.intersection(reads(node)):
            first_use[value] = position
            unseen.remove(value)
    return sorted(values, key=first_use.__getitem__)
