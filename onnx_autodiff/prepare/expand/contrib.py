"""Guards for onnxruntime's own operators, which have no ONNX schema and gain options with each release."""

from __future__ import annotations

from collections.abc import Collection

from onnx_autodiff.emit.call import Call
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import is_used

MICROSOFT = "com.microsoft"


def understand(n: Call, *attributes: str, inputs: Collection[int], outputs: Collection[int] = (0,)) -> None:
    """Refuse a node that has any other attribute or input than these, or of which another output is read."""
    for name in n.node.attributes:
        if name not in attributes:
            raise Unsupported(f"its attribute {name} is not supported")
    for index, value in enumerate(n.node.inputs):
        if value is not None and index not in inputs:
            raise Unsupported(f"its optional input {index}, '{value.name}', is not supported")
    for index, output in enumerate(n.node.outputs):
        if index not in outputs and is_used(output):
            raise Unsupported(f"its optional output {index}, '{output.name}', is not supported")


def require_off(n: Call, *attributes: str) -> None:
    for name in attributes:
        if n.int(name, 0):
            raise Unsupported(f"it sets {name}, which is not supported")
