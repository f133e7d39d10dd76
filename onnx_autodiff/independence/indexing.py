"""How reading and writing by index treat the examples. An index along their axis must be each example's own number."""

from __future__ import annotations

import contextlib

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.scopes import behind, input_of, made_by, operator_name
from onnx_autodiff.graph.tensors import Array, read, stored_tensor
from onnx_autodiff.graph.traits import EVERY, MOVING, VIEWS
from onnx_autodiff.independence.layout import RULES, Along, Mixes, Mixing, Site, agreed, keeps_examples, known_shape
from onnx_autodiff.shapes.dims import Dim, exact_quotient
from onnx_autodiff.shapes.facts import facts_of

_READS_OTHERS = "its indices may pick from other examples"
_WRITES_OTHERS = "it scatters along the axis of the examples"
_LONGEST_ARITHMETIC = 32  # Exporters number the examples in a few steps.
_RELABELLING = VIEWS | {"Cast", "Expand"}


@keeps_examples("Gather", data=(0, 1))
def gather(n: Site) -> Along:
    axis, data = n.int("axis") % len(n.shape(0)), n.held.get(0)
    found = [n.held[1].at(axis + n.held[1].axis)] if 1 in n.held else []
    if data is not None and data.axis == axis:
        stride = exact_quotient(n.shape(0)[axis], n.batch) if data.outer == 1 else None
        own = _numbering(n, n.value(1), stride)
        found.append(own.at(axis + own.axis))
    elif data is not None:
        found.append(data if data.axis < axis else data.at(data.axis + len(n.shape(1)) - 1))
    return agreed(found)


@keeps_examples("GatherElements", data=(0, 1))
def gather_elements(n: Site) -> Along:
    if 0 in n.held and (n.held[0].axis == n.int("axis") % len(n.shape(0)) or not _spans_alike(n, n.held[0].axis)):
        raise Mixes(_READS_OTHERS, Mixing.UNKNOWN)
    return agreed(n.held.values())


@keeps_examples("GatherND", data=(0, 1))
def gather_nd(n: Site) -> Along:
    data, shared_axes, (*leading, depth) = n.held.get(0), n.int("batch_dims"), n.shape(1)
    found = [n.held[1]] if 1 in n.held else []
    if not isinstance(depth, int) or any(layout.axis == len(leading) for layout in found):
        raise Mixes(_READS_OTHERS, Mixing.UNKNOWN)
    if data is not None and data.axis < shared_axes:
        found.append(data)
    elif data is not None and data.axis >= shared_axes + depth:
        found.append(n.from_the_right(0))
    elif data is not None:
        found.append(_numbering_in_column(n, data.axis - shared_axes, n.shape(0)[data.axis] == n.batch))
    return agreed(found)


@keeps_examples("ScatterElements", data=EVERY)
def scatter_elements(n: Site) -> Along:
    layout = agreed(n.held.values())
    if layout.axis == n.int("axis") % len(n.shape(0)) or not _spans_alike(n, layout.axis):
        raise Mixes(_WRITES_OTHERS)
    return layout


@keeps_examples("ScatterND", data=(0, 2))
def scatter_nd(n: Site) -> Along:
    """The examples must lie within the slices that are written whole, or each must be written to its own place."""
    depth = n.shape(1)[-1]
    if set(n.held.values()) == {Along(0)} and other_columns(n) is not None:
        return Along(0)
    if not isinstance(depth, int) or any(n.from_the_right(index).axis < depth for index in n.held):
        raise Mixes(_WRITES_OTHERS, Mixing.ORDERED if behind(n.value(1), MOVING).is_graph_input() else Mixing.UNKNOWN)
    return agreed(map(n.from_the_right, n.held))


def other_columns(n: Site) -> list[ir.Value] | None:
    """Exporters assign to a slice with indices whose first column counts through the examples. None for others."""
    with contextlib.suppress(Mixes):
        is_numbered = _numbering_in_column(n, 0, n.shape(0)[0] == n.shape(1)[0] == n.batch) == Along(0)
        if is_numbered and (joining := made_by(n.value(1), "Concat")):
            return list(filter(None, joining.inputs[1:]))
    return None


def _spans_alike(n: Site, axis: int) -> bool:
    return n.shape(0)[axis] == n.shape(1)[axis]


def _numbering_in_column(n: Site, column: int, is_plain: bool) -> Along:
    """As exporters write `mask[arange(batch)[:, None], positions]`."""
    indices, rank = n.value(1), len(n.shape(1))
    if is_plain and (tensor := stored_tensor(indices)) is not None:
        return _stored_numbering(read(tensor)[..., column], n.batch, 1)
    node = made_by(indices, "Concat")
    if is_plain and node and node.attributes["axis"].as_int() % rank == rank - 1:
        parts = [part for part in node.inputs if part is not None]
        if all(known_shape(part)[-1] == 1 for part in parts):
            return _numbering(n, parts[column], 1)
    raise Mixes(_READS_OTHERS, Mixing.UNKNOWN)


def _numbering(n: Site, indices: ir.Value, stride: Dim | None, depth: int = 0) -> Along:
    """The axis along which `indices // stride` counts 0, 1, 2 and so on through the examples."""
    if depth > _LONGEST_ARITHMETIC:
        raise Mixes(_READS_OTHERS, Mixing.UNKNOWN)
    if stride is not None and (tensor := stored_tensor(indices)) is not None:
        return _stored_numbering(read(tensor), n.batch, stride)
    if behind(indices, MOVING).is_graph_input():
        raise Mixes(_READS_OTHERS)
    if stride is None or (node := indices.producer()) is None:
        raise Mixes(_READS_OTHERS, Mixing.UNKNOWN)
    name, operands = operator_name(node), [value for value in node.inputs if value is not None]

    def through(operand: ir.Value, inner_stride: Dim) -> Along:
        return RULES[name][0](Site(node, n.model, n.batch, {operand: _numbering(n, operand, inner_stride, depth + 1)}))

    if name == "Range" and [facts_of(x).items for x in operands] == [[0], [n.batch * stride], [1]]:
        return Along(0)
    if name in _RELABELLING and facts_of(indices).dtype in (ir.DataType.INT64, ir.DataType.INT32):
        return through(operands[0], stride)
    for operand, other in (operands, operands[::-1]) if name in ("Add", "Mul") else ():
        if name == "Mul" and facts_of(other).items == [stride]:
            return through(operand, 1)
        # An offset as large as the stride would take the last example past the end, which the runtime refuses.
        if name == "Add" and _is_offset(other):
            layout = through(operand, stride)
            if _is_constant_along(other, layout.axis - len(known_shape(indices))):
                return layout
    raise Mixes(_READS_OTHERS, Mixing.UNKNOWN)


def _stored_numbering(indices: Array, batch: Dim, stride: Dim) -> Along:
    """Each example must read the same places of its own part."""
    for axis, size in enumerate(indices.shape):
        if size == batch and isinstance(stride, int):
            places = np.moveaxis(indices, axis, -1) - stride * np.arange(indices.shape[axis])
            if ((places == places[..., :1]) & (places >= 0) & (places < stride)).all():
                return Along(axis)
    raise Mixes(_READS_OTHERS, Mixing.UNKNOWN)


def _is_offset(value: ir.Value) -> bool:
    """Whether it is a range from 0 upwards, in any shape."""
    node = made_by(behind(value, ("Identity", "Unsqueeze", "Reshape")), "Range")
    return node is not None and [facts_of(input_of(node, index)).items for index in (0, 2)] == [[0], [1]]


def _is_constant_along(value: ir.Value, from_the_end: int) -> bool:
    shape = known_shape(value)
    return len(shape) < -from_the_end or shape[from_the_end] == 1
