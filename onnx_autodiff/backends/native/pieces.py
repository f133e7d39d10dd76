"""Reading or writing a part of a value where it lies, in place of a Split, a Slice or a Concat."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.backends.native.kernel import has_port
from onnx_autodiff.graph.scopes import input_of, made_by
from onnx_autodiff.shapes.facts import facts_of

_SHORTEST_RUN = 16  # A loop over fewer neighbours would be slower than the copy.


class Piece(NamedTuple):
    """`size` entries of `value` from `start` on, along an `axis` that counts from the end. With axis 0, it is all."""

    value: ir.Value
    axis: int = 0
    start: int = 0
    size: int = 0


def piece_of(y: ir.Value) -> Piece:
    """What `y` is cut from, if its place there is known. Otherwise `y` itself."""
    if (node := made_by(y, "Split", "Slice")) is None or not has_port(x := input_of(node)):
        return Piece(y)
    match node.op_type, [bound and facts_of(bound).numbers for bound in node.inputs[1:]]:
        case "Split", _:
            axis = node.attributes.get_int("axis", 0)
            before = [_size(part, axis) for part in node.outputs[: y.index()]]
            return (all(before) and _placed(y, x, axis, sum(before))) or Piece(y)
        case "Slice", ([[start], _, [axis]] | [[start], _, [axis], [1]]) if whole := _size(x, int(axis)):
            return _placed(y, x, int(axis), range(whole)[int(start) :].start) or Piece(y)
    return Piece(y)


def joined_pieces(concat: ir.Node) -> list[Piece]:
    """The place of each input in the result. There are none unless all the inputs have one shape."""
    first = _placed(input_of(concat), concat.outputs[0], concat.attributes.get_int("axis", 0), 0)
    if first is None or len({x and facts_of(x).shape for x in concat.inputs}) > 1:
        return []
    return [first._replace(start=index * first.size) for index in range(len(concat.inputs))]


def _placed(part: ir.Value, whole: ir.Value, axis: int, start: int) -> Piece | None:
    if not (size := _size(part, axis)):
        return None
    run = (facts_of(part).shape or ())[axis:]
    is_long = math.prod(own if isinstance(own, int) else _SHORTEST_RUN for own in run) >= _SHORTEST_RUN
    return Piece(whole, -len(run), start, size) if is_long else None


def _size(value: ir.Value, axis: int) -> int:
    """0 if it is unknown."""
    size = (facts_of(value).shape or ())[axis] if has_port(value) else 0
    return size if isinstance(size, int) else 0
