"""Checking a finished model against the importer's limits. It relies on nothing that the lowering worked out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import onnx
import onnx_ir as ir

from onnx_autodiff.graph.edit import copy_model, reroute
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.proto import from_proto, to_proto
from onnx_autodiff.graph.scopes import captures, defined_in, name_of, nested, operator_name, places, subgraphs, walk
from onnx_autodiff.graph.tensors import Array, all_tensors, map_tensors, read
from onnx_autodiff.shapes.facts import FLOATS
from onnx_autodiff.targets.popart.limits import DEVICE_TYPES, IR_VERSION, OPERATORS, OPSET, RESERVED, Limits, spelled
from onnx_autodiff.targets.popart.static import is_known_at_import, is_overread, nested_branches, stored

_LARGEST_SETTING = 1024  # A larger float tensor is a weight, whose numbers no rule needs.
_PACKED_IN_INT32 = DEVICE_TYPES - {ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.UINT32}


class Rule(StrEnum):
    VERSION = "version"
    STRUCTURE = "structure"
    OPERATOR = "operator"
    TYPE = "type"
    SHAPE = "shape"
    ATTRIBUTE = "attribute"
    OPERAND = "operand"
    CONSTANT = "constant input"
    SUBGRAPH = "subgraph"
    NAME = "reserved name"
    STORAGE = "storage"
    MISREAD = "silently wrong"


@dataclass(frozen=True)
class Violation:
    rule: Rule
    reason: str
    node: str = ""
    operator: str = ""
    place: str = ""

    def __str__(self) -> str:
        return f"{self.operator} node '{self.node}' in {self.place}: {self.reason}" if self.node else self.reason


Findings = Iterator[tuple[Rule, str]]


def violations(model: ir.Model) -> list[Violation]:
    """Every known limit that `model` hits. That there is none does not show that Poplar can compile it."""
    found = [Violation(*finding) for finding in _of_file(model)]
    if any(violation.rule is Rule.VERSION for violation in found):
        return found  # The other rules would read the nodes with the wrong meanings.
    try:
        model = _with_inferred_shapes(model)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        complaint = " ".join(str(error).split())[:300]
        return [*found, Violation(Rule.STRUCTURE, f"it is not valid at opset {OPSET}: {complaint}")]
    found += [Violation(*finding) for finding in _of_main_graph(model.graph)]
    defined = _pass_constants_in(model)
    for graph, place in places(model).items():
        defined.update(graph.inputs, graph.initializers.values())
        for node in graph:
            findings = list(_of_node(node, defined, in_body=graph is not model.graph))
            found += [Violation(*finding, origin_of(node), operator_name(node), place) for finding in findings]
            defined.update(node.outputs)
    return found


def _with_inferred_shapes(model: ir.Model) -> ir.Model:
    def without_data(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        shape = ir.Shape(tensor.shape.numpy())
        if tensor.dtype in FLOATS and tensor.size > _LARGEST_SETTING:
            return ir.ExternalTensor("absent", 0, 0, tensor.dtype, shape=shape, name=tensor.name or "")
        return ir.tensor(read(tensor), name=tensor.name) if isinstance(tensor, ir.ExternalTensor) else tensor

    model = copy_model(model)
    map_tensors(model, without_data)
    return from_proto(onnx.shape_inference.infer_shapes(to_proto(model), check_type=True, strict_mode=True))


def _pass_constants_in(model: ir.Model) -> set[ir.Value]:
    """Replace what a nested branch captures by values that arrive at run time, as PopART does, and return those."""
    passed = set()
    for branch in nested_branches(model):
        inside = set(walk(branch))
        for value in filter(is_known_at_import, captures(branch)):
            passed.add(unknown := ir.Value(name=value.name, type=value.type, shape=value.shape))
            reroute([use for use in value.uses() if use.node in inside], unknown)
    return passed


def _of_file(model: ir.Model) -> Findings:
    if dict(model.opset_imports) != {"": OPSET}:
        listed = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opset_imports.items())
        yield Rule.VERSION, f"it imports {listed}, not ai.onnx {OPSET} alone"
    if model.ir_version > IR_VERSION:
        yield Rule.VERSION, f"its IR version is {model.ir_version}, above {IR_VERSION}"
    if model.functions:
        yield Rule.STRUCTURE, "it has functions, which PopART never reads"
    for tensor in all_tensors(model):
        if (
            isinstance(tensor, ir.serde.TensorProtoTensor)
            and tensor.dtype in _PACKED_IN_INT32
            and tensor.raw.int32_data
        ):
            yield Rule.STORAGE, f"tensor '{tensor.name}' keeps {spelled(tensor.dtype)} in int32_data, not raw_data"


def _of_main_graph(graph: ir.Graph) -> Findings:
    for value in dict.fromkeys([*graph.inputs, *graph.outputs]):
        subject = f"{'input' if value.is_graph_input() else 'output'} '{value.name}'"
        if match := RESERVED.search(name_of(value)):
            yield Rule.NAME, f"the name of {subject} contains '{match[0]}', which PopART keeps for itself"
        if value.is_graph_input() and value.is_initializer():
            yield Rule.STRUCTURE, f"{subject} has an initializer, so PopART would not let it be fed"
        yield from _of_value(value, subject, on_device=True)
    for name, count in Counter(body.name for body in nested(graph)).items():
        if count > 1:
            yield Rule.SUBGRAPH, f"{count} graphs are named '{name}'"


def _of_value(value: ir.Value, subject: str, *, on_device: bool) -> Findings:
    if not isinstance(value.type, ir.TensorType):
        yield Rule.TYPE, f"{subject} is not a tensor"
        return
    if on_device and value.dtype not in DEVICE_TYPES:
        yield Rule.TYPE, f"{subject} holds {spelled(value.dtype)}, which an IPU lacks"
    if value.shape is None or not value.shape.is_static():
        yield Rule.SHAPE, f"{subject} has no fixed shape"
    elif 0 in value.shape.numpy():
        yield Rule.SHAPE, f"{subject} has no elements"


def _of_node(node: ir.Node, defined: set[ir.Value], *, in_body: bool) -> Findings:
    if (limits := OPERATORS.get(operator_name(node))) is None:
        yield Rule.OPERATOR, "PopART has no such operator"
        return
    if in_body and not limits.in_bodies:
        yield Rule.SUBGRAPH, "it works only in the main graph"
    if any(value is not None and value not in defined for value in node.inputs):
        yield Rule.STRUCTURE, "it comes before a node that it reads"
    if is_overread(node):
        yield Rule.STORAGE, "PopART reads its bools as int32, and so past their end"
    yield from _of_attributes(node, limits)
    yield from _of_inputs(node, limits, in_body=in_body)
    yield from _of_outputs(node, limits)
    for body in subgraphs(node):
        yield from _of_body(node, body)
    if all(value is None or (value.shape is not None and value.shape.is_static()) for value in node.inputs):
        yield from ((Rule.MISREAD, reason) for reason in _misreadings(node))


def _of_attributes(node: ir.Node, limits: Limits) -> Findings:
    for name in limits.required:
        if name not in node.attributes:
            yield Rule.ATTRIBUTE, f"it lacks the attribute {name}"
    for name, attribute in node.attributes.items():
        items = attribute.value if isinstance(attribute.value, list | tuple) else [attribute.value]
        if name in limits.forbidden:
            yield Rule.ATTRIBUTE, f"PopART does not take the attribute {name}"
        elif (name in limits.choices and any(item not in limits.choices[name] for item in items)) or (
            name in limits.non_negative and min(items) < 0
        ):
            yield Rule.ATTRIBUTE, f"PopART does not take {name}={attribute.value}"


def _of_inputs(node: ir.Node, limits: Limits, *, in_body: bool) -> Findings:
    at_import = all(map(is_known_at_import, node.outputs)) and not any(v.is_graph_output() for v in node.outputs)
    for index, value in enumerate(node.inputs):
        if value is None:
            if in_body or index not in limits.omissible:
                yield Rule.OPERAND, f"its input {index} has an empty name"
        elif index in limits.forbidden_inputs:
            yield Rule.OPERAND, f"PopART does not take its input {index}"
        elif index in limits.constants:
            if not is_known_at_import(value):
                yield Rule.CONSTANT, f"its input {index} is not known at import"
            elif value.dtype not in limits.constants[index]:
                yield Rule.CONSTANT, f"its input {index} may not hold {spelled(value.dtype)}"
        elif not at_import and not (_is_int32_on_device(value) and node.op_type == "Cast"):
            allowed = {limits.operand: limits.types, limits.indices: {ir.DataType.INT32}}.get(index, DEVICE_TYPES)
            if value.dtype not in allowed:
                yield Rule.TYPE, f"its input {index} may not hold {spelled(value.dtype)} at run time"
        is_spare = value is None or (node.op_type == "Resize" and index > 0)
        if not is_spare and value is not None and value.shape is not None:
            if any(size == 0 for size in value.shape):
                yield Rule.SHAPE, f"its input {index} has no elements"
            if index == 0 and value.shape.rank() < limits.least_rank:
                yield Rule.SHAPE, f"its input has fewer than {limits.least_rank} axes"


def _of_outputs(node: ir.Node, limits: Limits) -> Findings:
    named = [value for value in node.outputs if value.name]
    if len(named) not in limits.outputs:
        yield Rule.OPERAND, f"it has {len(named)} outputs, not {limits.outputs[0]}"
    for value in named if node.op_type != "Constant" else ():
        on_device = not (is_known_at_import(value) or _is_int32_on_device(value))
        yield from _of_value(value, "its result", on_device=on_device)


def _is_int32_on_device(value: ir.Value) -> bool:
    """ONNX calls these int64. Both agree once it is cast."""
    if (node := value.producer()) is not None:
        return node.op_type in OPERATORS and OPERATORS[node.op_type].int32_output == value.index()
    graph = value.graph
    is_counter = graph is not None and len(graph.inputs) > 1 and value is graph.inputs[0]
    return is_counter and value.dtype == ir.DataType.INT64


def _of_body(node: ir.Node, body: ir.Graph) -> Findings:
    if body.initializers:
        yield Rule.SUBGRAPH, "its body has initializers"
    if not set(body.outputs) <= set(defined_in(body)):
        yield Rule.SUBGRAPH, "its body returns an outer value without an Identity"
    if node.op_type == "If" and list(map(_form, body.outputs)) != list(map(_form, subgraphs(node)[0].outputs)):
        yield Rule.SUBGRAPH, "its branches give different shapes"
    if node.op_type == "Loop":
        for initial, before, after in zip(node.inputs[2:], body.inputs[2:], body.outputs[1:]):
            if not _form(initial) == _form(before) == _form(after):
                yield Rule.SUBGRAPH, f"its carried value '{before.name}' changes shape"


def _misreadings(node: ir.Node) -> Iterator[str]:
    """What PopART imports without a complaint, and then computes differently from ONNX."""
    operator, position = node.op_type, OPERATORS[node.op_type].indices
    if operator == "Dropout":
        yield "PopART never drops anything in an inference session"
    if operator == "Scan":
        yield "PopART joins the results of a Scan's steps instead of stacking them"
    if position is not None and (indices := _numbers(node, position)) is not None and (indices < 0).any():
        yield "negative indices do not wrap"
    is_idle = _form(node.outputs[0]) == _form(next(iter(node.inputs), None))
    if operator in ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare") and is_idle:
        yield "it keeps the shape, so PopART would replace it by Identity"
    if operator == "Slice" and (steps := _numbers(node, 4)) is not None and (steps != 1).any():
        if node.inputs[0] is not None and is_known_at_import(node.inputs[0]):
            yield "PopART ignores the steps when it slices a constant"
        elif (abs(steps) != 1).any():
            yield "steps beyond 1 and -1 need a pattern that is off by default"
    if operator == "Pad" and (pads := _numbers(node, 1)) is not None and (pads < 0).any():
        yield "negative pads may not crop"
    if (
        operator == "Expand"
        and (target := _numbers(node, 1)) is not None
        and len(target) < len(_form(node.inputs[0])[1])
    ):
        yield "its shape has fewer entries than its input has axes"
    if operator == "OneHot" and node.attributes.get_int("axis", -1) < -1:
        yield "an axis below -1 is not counted from the end"
    if operator == "Resize" and len(node.inputs) > 3 and node.inputs[3] is not None:
        yield "sizes are turned into scales, and may come out one short"


def _numbers(node: ir.Node, index: int) -> Array | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else stored(value)
    return None if tensor is None or isinstance(tensor, ir.ExternalTensor) else read(tensor)


def _form(value: ir.Value | None) -> tuple[ir.DataType | None, list[object]]:
    return (None, []) if value is None else (value.dtype, list(value.shape or ()))
