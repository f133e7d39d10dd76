"""Finding the damage in a `ModelProto` that parses, and that onnx-ir would trip over only much later."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from onnx_autodiff.errors import FileError
from onnx_autodiff.graph.limits import MAX_RANK

ELEMENT_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}

_MAX_ELEMENTS = 1 << 56  # numpy refuses such a shape even for an empty array.


def damaged(fault: str) -> FileError:
    return FileError(f"{fault}. The model is damaged: export it again.")


def screen(model: onnx.ModelProto) -> None:
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        texts, parts = _fields(message.DESCRIPTOR)
        for name in texts:
            _check_text(message, name)
        for name in parts:
            part = getattr(message, name)
            if not isinstance(part, Message):
                pending += part
            elif message.HasField(name):
                pending.append(part)
        if fault := _fault(message):
            raise damaged(fault)


def _fault(message: Message) -> str | None:
    if isinstance(message, onnx.TensorProto) and (fault := _tensor_fault(message)):
        return f"tensor '{message.name}' {fault}"
    if isinstance(message, onnx.NodeProto):
        is_repeated = len({attribute.name for attribute in message.attribute}) < len(message.attribute)
        return f"{message.op_type} node '{message.name}' has an attribute twice" if is_repeated else None
    if isinstance(message, onnx.AttributeProto):
        lacks_tensor = message.type == message.TENSOR and not (message.ref_attr_name or message.HasField("t"))
        return f"attribute '{message.name}' has no value" if lacks_tensor or not message.type else None
    if isinstance(message, onnx.OperatorSetIdProto) and not 0 <= message.version < 1 << 31:
        return f"there is no opset {message.version}"
    return None


@functools.cache
def _fields(descriptor: Descriptor) -> list[list[str]]:
    wanted = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
    return [[field.name for field in descriptor.fields if field.type == each] for each in wanted]


def _check_text(message: Message, name: str) -> None:
    """Protobuf hands over bytes where a string is not UTF-8. In a comment, that does no harm."""
    value = getattr(message, name)
    for text in () if isinstance(value, str) else (value,) if isinstance(value, bytes) else value:
        if isinstance(text, bytes) and name == "doc_string":
            setattr(message, name, text.decode(errors="replace"))
        elif isinstance(text, bytes):
            raise damaged(f"the name {text[:60]!r} is not UTF-8")


def _tensor_fault(tensor: onnx.TensorProto) -> str | None:
    if tensor.data_type not in ELEMENT_TYPES:
        return f"has the unknown element type {tensor.data_type}"
    if not _is_possible(tensor.dims):
        return f"has the impossible shape {list(tensor.dims)[:MAX_RANK]}"
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return "holds strings in another file" if tensor.data_type == onnx.TensorProto.STRING else None
    return None if _is_filled(tensor) else f"does not hold the data for its shape {list(tensor.dims)}"


def _is_possible(dims: Sequence[int]) -> bool:
    return len(dims) <= MAX_RANK and min(dims, default=0) >= 0 and math.prod(filter(None, dims)) < _MAX_ELEMENTS


def _is_filled(tensor: onnx.TensorProto) -> bool:
    count, dtype = math.prod(tensor.dims), ir.DataType(tensor.data_type)
    if dtype == ir.DataType.STRING:
        return len(tensor.string_data) == count
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == math.ceil(count * dtype.itemsize)
    field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
    if dtype.bitwidth < 8:
        return len(getattr(tensor, field)) == math.ceil(count * dtype.itemsize)
    return len(getattr(tensor, field)) == count * (2 if dtype.name.startswith("COMPLEX") else 1)
