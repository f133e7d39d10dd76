"""What the ONNX standard says about each operator."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from onnx_autodiff.graph.scopes import roots

OLDEST_OPSET = 7
WORKING_OPSET = 21  # Older models are raised to this one, so that rules need no version checks.
PORTABLE_OPSET = 17  # By default, older models are written at this one.
NEWEST_OPSET = 28  # The last one that onnxruntime loads, and that the rules were written against.

PRIVATE_DOMAIN = "onnx_autodiff"

MVN_EPSILON = 1e-9  # MeanVarianceNormalization adds this to the deviation.

_WRITTEN = "onnx_autodiff.written_opset"

# The schemas give the words that an attribute may hold only in prose.
_DIRECTIONS = "forward reverse bidirectional"
CHOICES = {
    key: words.split()
    for key, words in {
        ("GRU", "direction"): _DIRECTIONS,
        ("LSTM", "direction"): _DIRECTIONS,
        ("RNN", "direction"): _DIRECTIONS,
        ("GridSample", "mode"): "linear nearest cubic bilinear bicubic",
        ("GridSample", "padding_mode"): "zeros border reflection",
        ("Pad", "mode"): "constant reflect edge wrap",
        ("Resize", "mode"): "nearest linear cubic",
        ("Resize", "nearest_mode"): "round_prefer_floor round_prefer_ceil floor ceil",
        ("Resize", "keep_aspect_ratio_policy"): "stretch not_larger not_smaller",
        ("ScatterElements", "reduction"): "none add mul max min",
        ("ScatterND", "reduction"): "none add mul max min",
    }.items()
}


def plan_opset(model: ir.Model, chosen: int | None, newest: int = NEWEST_OPSET) -> None:
    """Note the opset to write, while the model still has its source's."""
    versions = (root.opset_imports.get("", 0) for root in roots(model))
    model.meta[_WRITTEN] = chosen or min(max(PORTABLE_OPSET, *versions), newest), chosen is not None


def written_opset(model: ir.Model) -> int:
    return int(model.meta[_WRITTEN][0])


def is_opset_chosen(model: ir.Model) -> bool:
    return bool(model.meta[_WRITTEN][1])


def schema_of(node: ir.Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    return schema_for(node.op_type, opsets.get(node.domain, 1), node.domain)


@functools.cache
def schema_for(op_type: str, version: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def attribute_types(schema: onnx.defs.OpSchema) -> dict[str, ir.AttributeType]:
    return {name: ir.AttributeType(a.type.value) for name, a in schema.attributes.items()}  # type: ignore[attr-defined]


@functools.cache
def attribute_defaults(schema: onnx.defs.OpSchema) -> dict[str, ir.Attr]:
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    return {default.name: ir.serde.deserialize_attribute(default) for default in defaults if default.type}


@functools.cache
def input_type_variables(schema: onnx.defs.OpSchema) -> tuple[str, ...]:
    """Such as `("B", "T", "T")` for Where. The last one repeats for a variadic input."""
    return tuple(formal.type_str for formal in schema.inputs)
