"""Forms of the operators that move elements, or tell of shapes."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    count,
    dim,
    flat,
    full,
    ones_vector,
    rank_of,
    reshape,
    scalar,
    shape_of,
    vector,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import END, Tensor, constant, op
from onnx_autodiff.shapes.facts import Kind
from onnx_autodiff.targets.opsets.registry import before

INT64 = ir.DataType.INT64


@before(15, "Shape")
def whole_shape(n: Call) -> Tensor | None:
    if not n.int("start") and not n.has("end"):
        return None
    return op.Slice.outputs([n.output.facts], op.Shape(n.inputs[0]), [n.int("start")], [n.int("end", END)])[0]


@before(14, "Reshape")
def reshape_with_zeros_copied(n: Call) -> Tensor | None:
    """A size of 0 used to mean the input's size along that axis."""
    if not n.int("allowzero"):
        return None
    (x, sizes), wanted = n.inputs, n.output.shape
    held = dict(enumerate(x.shape or ()))
    doubtful = [
        size != held.get(axis) for axis, size in enumerate(wanted or ()) if not isinstance(size, int) or not size
    ]
    if wanted is None or any(doubtful):
        # An empty tensor gets a 0 along every axis, for the target's zeros to copy.
        elements = op.Reshape(x, [-1])
        x = op.Expand(elements, op.Expand(op.Min(op.Shape(elements), 1), op.Shape(sizes)))
    return op.Reshape.outputs([n.output.facts], x, sizes)[0]


@before(18, "Split")
def split_by_sizes(n: Call) -> list[Tensor] | None:
    if not n.has("num_outputs"):
        return None
    (x,), axis, parts = n.inputs, n.int("axis"), len(n.outputs)
    longest = (dim(x, axis) + (parts - 1)) // parts
    sizes = vector(*[longest] * (parts - 1), dim(x, axis) - longest * (parts - 1))
    return op.Split.outputs([y.facts for y in n.outputs], x, sizes, axis=axis)


@before(13, "Split")
def split_by_slices(n: Call) -> list[Tensor] | None:
    x, sizes = n.inputs[0], n.optional(1)
    if sizes is None or sizes.numbers is not None:
        return None
    bounds = list(itertools.accumulate((sizes[i : i + 1] for i in range(len(n.outputs))), initial=vector(0)))
    return [op.Slice(x, start, end, [n.int("axis")]) for start, end in itertools.pairwise(bounds)]


@before(13, "Unsqueeze")
def unsqueeze_by_reshape(n: Call) -> Tensor | None:
    x, axes = n.inputs
    if axes.numbers is not None:
        return None if axes.numbers else x
    rank = rank_of(x) + count(axes)
    is_old = op.ScatterElements(ones_vector(rank), flat(axes) % op.Max(rank, 1), full(count(axes), 0, INT64))
    return reshape(x, op.Gather(vector(1, shape_of(x)), op.CumSum(is_old, constant(0)) * is_old))


@before(18, "Pad")
def pad_every_axis(n: Call) -> Tensor | None:
    (x, pads), axes = n.inputs[:2], n.optional(3)
    if axes is None:
        return None
    if x.rank and axes.numbers:
        slots = [axis % x.rank + side for side in (0, x.rank) for axis in axes.numbers]
        pads = op.Gather(vector(pads, 0), [slots.index(slot) if slot in slots else -1 for slot in range(2 * x.rank)])
    else:
        starts = axes.cast(INT64) % rank_of(x)
        pads = op.ScatterElements(full(2 * rank_of(x), 0, INT64), vector(starts, starts + rank_of(x)), pads)
    return op.Pad.outputs([n.output.facts], x, pads, n.optional(2), **n.node.attributes)[0]


@before(18, "Resize")
def resize_every_axis(n: Call) -> Tensor | None:
    x, region, scales, sizes = n.inputs[0], n.optional(1), n.optional(2), n.optional(3)
    if not n.has("axes") or n.string("keep_aspect_ratio_policy") != "stretch":
        return None
    rank, axes = rank_of(x), vector(n.ints("axes")) % rank_of(x)
    if sizes is not None:
        scales, sizes = None, op.ScatterElements(shape_of(x), axes, sizes)
    elif scales is not None:
        scales = op.ScatterElements(full(rank, 1, scales.dtype), axes, scales)
    if region is not None and n.string("coordinate_transformation_mode") == "tf_crop_and_resize":
        whole = op.Concat(full(rank, 0, region.dtype), full(rank, 1, region.dtype), axis=0)
        region = op.ScatterElements(whole, vector(axes, axes + rank), region)
    return op.Resize.outputs([n.output.facts], x, region, scales, sizes, **{**n.node.attributes, "axes": None})[0]


@before(13, "Resize")
def resize_with_every_input(n: Call) -> Tensor | None:
    x, region, scales, nothing = n.inputs[0], n.optional(1), n.optional(2), np.zeros(0, np.float32)
    if region is not None and scales is not None:
        return None
    given = (constant(nothing) if setting is None else setting for setting in (region, scales))
    return op.Resize.outputs([n.output.facts], x, *given, n.optional(3), **n.node.attributes)[0]


@before(14, "Trilu")
def triangle_by_mask(n: Call) -> Tensor:
    x, k = n.inputs[0], n.optional(1)
    diagonals, first = arange(dim(x, -1)) - op.Unsqueeze(arange(dim(x, -2)), [1]), 0 if k is None else scalar(k)
    is_kept = diagonals >= first if n.int("upper") else diagonals <= first
    return is_kept & x if x.dtype == ir.DataType.BOOL else op.Where(is_kept, x, 0)


@before(14, "Identity")
def copy_of_a_sequence(n: Call) -> Tensor | None:
    (x,) = n.inputs
    if x.facts.kind is not Kind.SEQUENCE or not n.output.value.is_graph_output():
        return None
    return op.SequenceErase.outputs([n.output.facts], op.SequenceInsert(x, constant([], x.dtype)))[0]
