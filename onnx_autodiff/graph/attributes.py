"""Reading a node's attributes with the standard's defaults filled in, and making new ones."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.schemas import attribute_defaults, attribute_types, schema_of

_Type = ir.AttributeType


class Attributes:
    """Each reader takes the node's own value, else the schema's default, else the one given here."""

    def __init__(self, node: ir.Node, opsets: Mapping[str, builtins.int]) -> None:
        self.node, self._opsets = node, opsets

    @property
    def schema(self) -> onnx.defs.OpSchema | None:
        return schema_of(self.node, self._opsets)

    def has(self, name: str) -> bool:
        return name in self.node.attributes

    def int(self, name: str, default: builtins.int | None = None) -> builtins.int:
        return int(self._value(name, default, _Type.INT))

    def ints(self, name: str, default: list[builtins.int] | None = None) -> list[builtins.int]:
        """To runtimes, an empty list is as good as none."""
        return list(self._value(name, default, _Type.INTS) or default or ())

    def float(self, name: str, default: builtins.float | None = None) -> builtins.float:
        return float(self._value(name, default, _Type.FLOAT, _Type.INT))

    def floats(self, name: str, default: list[builtins.float] | None = None) -> list[builtins.float]:
        return list(self._value(name, default, _Type.FLOATS, _Type.INTS))

    def string(self, name: str, default: str | None = None) -> str:
        return str(self._value(name, default, _Type.STRING))

    def strings(self, name: str, default: list[str] | None = None) -> list[str]:
        return list(self._value(name, default, _Type.STRINGS))

    def graph(self, name: str) -> ir.Graph:
        return self.node.attributes[name].as_graph()

    def _value(self, name: str, default: object, *types: ir.AttributeType) -> Any:
        attribute = self.node.attributes.get(name)
        if attribute is None and self.schema is not None:
            attribute = attribute_defaults(self.schema).get(name)
        if attribute is None and default is None:
            raise Unsupported(f"it lacks the attribute {name}")
        if attribute is not None and attribute.type not in types:
            raise Unsupported(f"it has attribute {name} as {attribute.type.name}, not {types[0].name}")
        return default if attribute is None else attribute.value


def make_attribute(name: str, value: Any, schema: onnx.defs.OpSchema | None) -> ir.Attr:
    """The schema decides the type, so that `alpha=1` is a float and `axes=[]` is a list of integers."""
    if isinstance(value, ir.Attr):
        return ir.Attr(name, value.type, value.value)
    if isinstance(value, np.ndarray):
        # `ir.tensor` tests protocols first, which takes a twentieth of a command's time.
        return ir.AttrTensor(name, ir.tensor(value) if value.dtype.kind in "OSU" else ir.Tensor(value))
    match attribute_types(schema)[name] if schema is not None else None:
        case ir.AttributeType.INT:
            return ir.AttrInt64(name, int(value))
        case ir.AttributeType.INTS:
            return ir.AttrInt64s(name, [int(item) for item in value])
        case ir.AttributeType.FLOAT:
            return ir.AttrFloat32(name, float(value))
        case None if isinstance(value, list | tuple) and not value:
            return ir.AttrInt64s(name, [])
        case declared:
            return ir.convenience.convert_attribute(name, value, declared)


def permutation(transpose: ir.Node, rank: int) -> list[int]:
    """By default, it reverses the axes."""
    return list(transpose.attributes.get_ints("perm", range(rank)[::-1]))
