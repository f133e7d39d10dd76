"""Damaging a valid model, as a list of integers dictates."""

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tests.support.models import nodes

_INTEGERS = [0, 1, -1, 2, 3, 7, 8, 11, 16, -5, 100, 2**31 - 1, -(2**31)]
_LONG_INTEGERS = [*_INTEGERS, 10**9, 2**40, 2**63 - 1, -(2**63)]
_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def damage_bytes(content, where, how):
    at = where % (len(content) or 1)
    edits = [b"", bytes([how // 4 % 256]), content[at : at + 1 + how // 4 % 9] * 2]
    return content[:at] + edits[how % 4] + content[at + 1 :] if how % 4 < 3 else content[:at]


def damage_structure(model, where, how):
    """Clear, repeat or change one field, anywhere in `model`."""
    slots = list(_slots(model))
    if not slots:
        return
    owner, field = slots[where % len(slots)]
    value, kind, choice = getattr(owner, field.name), how % 8, how // 8
    if kind == 0 or isinstance(value, Message):
        owner.ClearField(field.name)
    elif isinstance(value, str | bytes | int | float):
        setattr(owner, field.name, _other(model, field, value, choice))
    elif kind == 1:
        del value[choice % len(value)]
    elif kind == 2 or field.message_type:
        value.append(value[choice % len(value)])
    else:
        value[choice % len(value)] = _other(model, field, value[0], choice // len(value))


def _slots(message):
    for field, value in message.ListFields():
        yield message, field
        for child in [value] if isinstance(value, Message) else value if field.message_type else ():
            yield from _slots(child)


def _other(model, field, value, choice):
    if field.enum_type:
        options = list(field.enum_type.values_by_number)
    elif isinstance(value, int):
        options = _LONG_INTEGERS if field.type == FieldDescriptor.TYPE_INT64 else _INTEGERS
    elif isinstance(value, float):
        options = [0.0, -1.0, 1e30, float("inf"), float("nan")]
    elif isinstance(value, bytes):
        options = [b"", value[:-1], value * 2, b"\xff" * len(value), b"\x7f" * len(value), bytes(len(value))]
    elif field.name == "op_type":
        options = _OPERATORS
    else:
        options = ["", "other", *(name for node in nodes(model) for name in (*node.input, *node.output))]
    return options[choice % len(options)]
