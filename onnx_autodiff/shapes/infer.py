"""Working out facts for a whole model, or for one new node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import onnx_ir as ir

from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.limits import MAX_RANK
from onnx_autodiff.graph.scopes import name_of, operator_name, subgraphs
from onnx_autodiff.graph.tables import registering
from onnx_autodiff.shapes.dims import Dim, fresh
from onnx_autodiff.shapes.facts import Facts, facts_of, of_tensor, of_type, seen_from_outside, set_facts, unknowns_of
from onnx_autodiff.shapes.standard import ask_onnx

_VARIABLE = "onnx_autodiff.variable"


class Site(Attributes):
    """A node, as a shape rule sees it."""

    def __init__(self, node: ir.Node, model: ir.Model) -> None:
        super().__init__(node, model.opset_imports)
        self.model = model
        self.given = [None if value is None else facts_of(value) for value in node.inputs]

    @property
    def inputs(self) -> list[Facts]:
        """The inputs that are present."""
        return [facts for facts in self.given if facts is not None]

    def optional(self, index: int) -> Facts | None:
        return self.given[index] if index < len(self.given) else None


ShapeRule = Callable[[Site], Facts | Sequence[Facts] | None]
_Rule = TypeVar("_Rule", bound=ShapeRule)

SHAPE_RULES: dict[str, ShapeRule] = {}


def shape_rule(*operators: str) -> Callable[[_Rule], _Rule]:
    """Register what these operators give. A rule returns None to leave a node to ONNX's own inference."""
    return registering(SHAPE_RULES, operators)


def infer_model(model: ir.Model) -> None:
    """Give every value its facts, trusting only the declared types of the inputs."""
    # A default, such as a row of zeros that is broadcast, cannot keep up with the sizes that are fed.
    named: dict[bool, dict[str, Dim]] = {False: {}, True: {}}
    infer_graph(model.graph, [_of_input(value, named[value.is_initializer()]) for value in model.graph.inputs], model)


def infer_graph(graph: ir.Graph, arguments: Sequence[Facts], model: ir.Model) -> list[Facts]:
    for value in graph.initializers.values():
        if value.const_value is not None:
            _record(value, of_tensor(value.const_value))
    # An initializer that is also an input can be overridden, so this comes second.
    for value, facts in zip(graph.inputs, arguments):
        set_facts(value, facts)
    for node in graph:
        infer_node(node, model)
    return [facts_of(value) for value in graph.outputs]


def infer_node(node: ir.Node, model: ir.Model) -> None:
    site = Site(node, model)
    rule = _call if node.op_identifier() in model.functions else SHAPE_RULES.get(operator_name(node))
    try:
        known = rule(site) if rule else None
    except (IndexError, TypeError, ValueError, ArithmeticError, ir.serde.SerdeError, Unsupported):
        known = None  # This node fails for these inputs, which is harmless in a branch that they never take.
    results = [known] if isinstance(known, Facts) else list(known or ())
    if len(results) < len(node.outputs):
        answers = ask_onnx(node, site.given, model.opset_imports)
        results += [answer or _guess(value, site) for value, answer in zip(node.outputs, answers)][len(results) :]
    for value, facts in zip(node.outputs, results):
        _record(value, facts)


def mark_variable(value: ir.Value) -> None:
    """From the next inference on, nothing relies on the numbers stored for `value`."""
    value.meta[_VARIABLE] = True


def try_to_mark_variable(value: ir.Value, model: ir.Model) -> bool:
    """Forget the numbers of `value` at once, if no other fact rests on them. Returns whether they are now unknown."""
    facts, readers = facts_of(value), value.consumers()
    if facts.content is None:
        return True
    if value.is_graph_output() or any(subgraphs(node) or node.op_identifier() in model.functions for node in readers):
        return False
    before = {output: facts_of(output) for node in readers for output in node.outputs}
    set_facts(value, facts.without_content())
    for node in readers:
        infer_node(node, model)
    is_idle = all(facts_of(output).same_as(known) for output, known in before.items())
    for output, known in before.items():
        set_facts(output, known)
    if is_idle:
        mark_variable(value)
    else:
        set_facts(value, facts)
    return is_idle


def _record(value: ir.Value, facts: Facts) -> None:
    if facts.shape and (len(facts.shape) > MAX_RANK or any(isinstance(d, int) and d >> 63 for d in facts.shape)):
        facts = Facts(facts.dtype, kind=facts.kind)  # No run has such a shape, and sizes built on it grow without end.
    set_facts(value, facts.without_content() if facts.content is not None and _VARIABLE in value.meta else facts)


def _call(n: Site) -> list[Facts]:
    results = infer_graph(n.model.functions[n.node.op_identifier()].graph, n.inputs, n.model)
    outer = unknowns_of(n.inputs)
    return [seen_from_outside(facts, outer) for facts in results]


def _guess(value: ir.Value, n: Site) -> Facts:
    """For an operator that nobody knows. A float is the safe guess, since it is then checked for a gradient."""
    if value.type is not None:
        return of_type(value.type)
    return Facts(next((facts.dtype for facts in n.inputs if facts.is_float), ir.DataType.FLOAT))


def _of_input(value: ir.Value, named: dict[str, Dim]) -> Facts:
    assert value.type is not None, f"validation lets no untyped input through: {name_of(value)}"
    shape = None if value.shape is None else [_declared_dim(dim, named) for dim in value.shape]
    return of_type(value.type, shape)


def _declared_dim(dim: int | ir.SymbolicDim, named: dict[str, Dim]) -> Dim:
    if isinstance(dim, int):
        return dim if dim >= 0 else fresh()
    name = trusted_name(dim)
    return fresh() if name is None else named.setdefault(name, fresh(name))


def trusted_name(dim: ir.SymbolicDim) -> str | None:
    """Equal names mean equal sizes, but for the `?`, `-1` and `None` that exporters write for any size."""
    name = dim.value or ""
    return name if name != "None" and any(letter.isalpha() for letter in name) else None
