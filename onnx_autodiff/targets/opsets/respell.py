"""Spelling one node as an earlier opset does. Comparing the two schemas shows most of what must change."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from onnx_autodiff.emit.call import Call
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.attributes import make_attribute
from onnx_autodiff.graph.edit import set_inputs
from onnx_autodiff.graph.schemas import attribute_defaults, attribute_types, schema_for, schema_of
from onnx_autodiff.graph.tensors import tensor_of
from onnx_autodiff.passes.dce import erase_if_unused
from onnx_autodiff.shapes.facts import Kind, facts_of

Schema = onnx.defs.OpSchema


class Spelling(NamedTuple):
    inputs: Sequence[ir.Value | None]
    attributes: dict[str, ir.Attr]


def _is_per_axis(n: Call) -> bool:
    return n.inputs[1].facts.static_shape not in ((), (1,))


# What the schemas do not show: a setting, the opset that brought it, and whether a node has it.
_LATER_SETTINGS: dict[str, tuple[str, int, Callable[[Call], bool]]] = {
    "DequantizeLinear": ("scale for each channel", 13, _is_per_axis),
    "GridSample": ("form for other than images", 20, lambda n: n.inputs[0].rank not in (4, None)),
    "Mod": ("floored remainder of floats", 28, lambda n: n.output.facts.is_float and not n.int("fmod")),
    "Pad": ("mode wrap", 19, lambda n: n.string("mode") == "wrap"),
    "QuantizeLinear": ("scale for each channel", 13, _is_per_axis),
    "Resize": ("symmetric coordinates", 19, lambda n: "_symmetric" in n.string("coordinate_transformation_mode")),
    "RoiAlign": ("half_pixel", 16, lambda n: n.string("coordinate_transformation_mode") == "half_pixel"),
}
# Values at which an attribute asks for what the earlier opsets did without it, besides its default.
_IS_IDLE: dict[str, Callable[[Any], bool]] = {
    "coordinate_transformation_mode": lambda mode: mode == "output_half_pixel",
    "dilations": lambda dilations: set(dilations) <= {1},
    "round_mode": lambda _: True,  # These two concern only types that came with them.
    "saturate": lambda _: True,
}


def spelled(node: ir.Node, model: ir.Model, opset: int) -> Spelling | None:
    """None if the node is right as it stands.

    Raises:
        Unsupported: The opset cannot say it.
    """
    new, old = schema_of(node, model.opset_imports), schema_for(node.op_type, opset)
    if new is None or (old is not None and old.since_version == new.since_version):
        return None
    if old is None:
        raise Unsupported(f"opset {opset} has no such operator")
    if (later := _LATER_SETTINGS.get(node.op_type)) and opset < later[1] and later[2](Call(node, model)):
        raise Unsupported(f"opset {opset} lacks its {later[0]}")
    inputs, attributes = list(node.inputs), _attributes(node, new, old, opset)
    for index in reversed(range(len(old.inputs), min(len(inputs), len(new.inputs)))):
        attributes |= _as_attribute(inputs.pop(index), new.inputs[index].name, old, opset)
    if node.op_type == "DFT" and "axis" in old.attributes:
        attributes.setdefault("axis", ir.AttrInt64("axis", -2))  # The default of the input
    if node.op_type == "GridSample" and opset < 20 and (mode := attributes["mode"].as_string()) != "nearest":
        attributes["mode"] = ir.AttrString("mode", f"bi{mode}")
    if misfit := _misfit(old, tuple(map(_type_of, inputs)), tuple(map(_type_of, node.outputs))):
        raise Unsupported(f"opset {opset} does not have it for {misfit}")
    is_same = len(inputs) == len(node.inputs) and attributes == node.attributes.data
    return None if is_same else Spelling(inputs, attributes)


def respell(node: ir.Node, spelling: Spelling) -> None:
    inputs = list(spelling.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    settings = [value for value in node.inputs[len(inputs) :] if value is not None]
    set_inputs(node, inputs)
    erase_if_unused(settings)
    node.attributes.clear()
    node.attributes.update(spelling.attributes)


def _attributes(node: ir.Node, new: Schema, old: Schema, opset: int) -> dict[str, ir.Attr]:
    known, kept = attribute_types(old), dict(_changed_defaults(new, old))
    for name, attribute in node.attributes.data.items():
        default = attribute_defaults(new).get(name)
        if name in known:
            kept[name] = attribute
        elif node.op_type == "Constant":
            kept["value"] = ir.AttrTensor("value", tensor_of(node.outputs[0]))
        elif not (default and default.value == attribute.value) and not _IS_IDLE.get(name, _never)(attribute.value):
            raise Unsupported(f"opset {opset} lacks its attribute {name}")
    return kept


def _never(_: object) -> bool:
    return False


@functools.cache
def _changed_defaults(new: Schema, old: Schema) -> dict[str, ir.Attr]:
    earlier = attribute_defaults(old)
    return {
        name: a for name, a in attribute_defaults(new).items() if name in earlier and earlier[name].value != a.value
    }


def _as_attribute(value: ir.Value | None, name: str, old: Schema, opset: int) -> dict[str, ir.Attr]:
    """A setting kept its name when it became an input."""
    if value is None:
        return {}
    if name not in attribute_types(old):
        raise Unsupported(f"opset {opset} lacks its input {name}")
    if (numbers := facts_of(value).numbers) is None:
        raise Unsupported(f"opset {opset} takes its {name} only as a constant")
    is_list = attribute_types(old)[name] is ir.AttributeType.INTS
    return {name: make_attribute(name, numbers if is_list else numbers[0], old)} if numbers else {}


def _type_of(value: ir.Value | None) -> tuple[ir.DataType, Kind] | None:
    if value is None or not value.name or (facts := facts_of(value)).dtype == ir.DataType.UNDEFINED:
        return None
    return facts.dtype, facts.kind


@functools.cache
def _misfit(schema: Schema, *given: tuple[tuple[ir.DataType, Kind] | None, ...]) -> str | None:
    """The first type, among the inputs and then the outputs, that the schema does not take."""
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    for formals, types in zip((schema.inputs, schema.outputs), given):
        for index, found in enumerate(types):
            if found is not None:
                formal, spelling = formals[min(index, len(formals) - 1)], _type_string(*found)
                if spelling not in allowed.get(formal.type_str, [formal.type_str]):
                    return spelling
                if formal.is_homogeneous:
                    allowed[formal.type_str] = [spelling]
    return None


def _type_string(dtype: ir.DataType, kind: Kind) -> str:
    tensor = f"tensor({dtype.name.lower()})"
    inner = f"seq({tensor})" if kind in (Kind.SEQUENCE, Kind.OPTIONAL_SEQUENCE) else tensor
    return f"optional({inner})" if kind in (Kind.OPTIONAL, Kind.OPTIONAL_SEQUENCE) else inner
