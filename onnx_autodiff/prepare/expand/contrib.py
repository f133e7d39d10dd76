"""Guards for onnxruntime's own operators, which have no ONNX schema and gain options with each release."""

from __future__ import annotations

from collections.abc import Collection

from onnx_autodiff.emit.call import Call
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import is_used

MICROSOFT = "com.microsoft"

_SIZES = ("K", "N", "bits", "block_size", "num_heads", "kv_num_heads")


def understand(
    n: Call,
    *attributes: str,
    needs: Collection[int],
    takes: Collection[int] = (),
    outputs: Collection[int] = (0,),
    may_be_zero: Collection[str] = (),
) -> None:
    """Refuse a node that has any other attribute or input than these, or of which another output is read.

    For the sizes that `may_be_zero`, 0 means that the kernel works them out.
    """
    for name in n.node.attributes:
        if name not in attributes:
            raise Unsupported(f"its attribute {name} is not supported")
        if name in _SIZES and n.int(name) < (name not in may_be_zero):
            raise Unsupported(f"its attribute {name} is {n.int(name)}, which is no valid size")
    for index in needs:
        if n.optional(index) is None:
            raise Unsupported(f"it lacks its input {index}")
    for index, value in enumerate(n.node.inputs):
        if value is not None and index not in needs and index not in takes:
            raise Unsupported(f"its optional input {index}, '{value.name}', is not supported")
    for index, output in enumerate(n.node.outputs):
        if index not in outputs and is_used(output):
            raise Unsupported(f"its optional output {index}, '{output.name}', is not supported")


def require_off(n: Call, *attributes: str) -> None:
    for name in attributes:
        if n.int(name, 0):
            raise Unsupported(f"it sets {name}, which is not supported")
