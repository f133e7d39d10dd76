"""Facts of the operators that move elements about. They carry content along, which recovers most ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.attributes import permutation
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes import dims
from onnx_autodiff.shapes.dims import Dim, fresh
from onnx_autodiff.shapes.elementwise import broadcast_shapes
from onnx_autodiff.shapes.facts import MAX_CONTENT, Facts, Shape, holding, of_tensor, unknown_shape
from onnx_autodiff.shapes.infer import Site, shape_rule

_TO_THE_END = 2**31 - 1  # Exporters write this or more for "no bound".


def as_shape(sizes: Facts) -> Shape | None:
    """The shape that a tensor of sizes asks for."""
    items = sizes.items
    return None if items is None else tuple(item if dims.is_size(item) else fresh() for item in items)


def normal_axes(axes: Sequence[int], rank: int) -> list[int]:
    return [range(rank)[axis] for axis in axes]


def moved(x: Facts, shape: Sequence[Dim] | None, move: Callable[[Array], Any] | None = None) -> Facts:
    """`x` in a new shape. Its content goes through `move`, or is only reshaped."""
    result = x.shaped(shape)
    sizes = result.static_shape
    if x.content is None or sizes is None or math.prod(sizes) > MAX_CONTENT:
        return result
    return holding(x.dtype, np.asarray(move(x.content) if move else x.content, dtype=object).reshape(sizes))


@shape_rule("Shape")
def shape(n: Site) -> Facts:
    x = n.inputs[0]
    if x.shape is not None:
        return holding(ir.DataType.INT64, x.shape[n.int("start") : n.int("end", len(x.shape))])
    return Facts(ir.DataType.INT64, (fresh(),))


@shape_rule("Size")
def size(n: Site) -> Facts:
    x = n.inputs[0]
    return holding(ir.DataType.INT64, fresh() if x.shape is None else math.prod(x.shape))


@shape_rule("Reshape")
def reshape(n: Site) -> Facts:
    x, target = n.inputs
    if (items := target.items) is None:
        return x.shaped(None)
    if not n.int("allowzero"):
        items = [item if item != 0 else None if x.shape is None else x.shape[axis] for axis, item in enumerate(items)]
    unknown = [axis for axis, item in enumerate(items) if not dims.is_size(item)]
    if len(unknown) == 1 and x.shape is not None:
        others = math.prod(item for axis, item in enumerate(items) if axis not in unknown)
        items[unknown[0]] = dims.exact_quotient(math.prod(x.shape), others)
    return moved(x, [item if dims.is_size(item) else fresh() for item in items])


@shape_rule("Flatten")
def flatten(n: Site) -> Facts:
    x, axis = n.inputs[0], n.int("axis")
    if x.shape is None:
        return x.shaped(unknown_shape(2))
    return moved(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@shape_rule("Squeeze")
def squeeze(n: Site) -> Facts:
    x, axes = n.inputs[0], n.optional(1)
    if x.shape is None:
        return x.shaped(None)
    if axes is None or axes.numbers == []:
        return moved(x, None if x.static_shape is None else [dim for dim in x.shape if dim != 1])
    if axes.numbers is None:
        return x.shaped(None if axes.items is None else unknown_shape(len(x.shape) - len(axes.items)))
    dropped = normal_axes(axes.numbers, len(x.shape))
    return moved(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@shape_rule("Unsqueeze")
def unsqueeze(n: Site) -> Facts:
    x, axes = n.inputs
    if x.shape is None or axes.items is None:
        return x.shaped(None)
    rank = len(x.shape) + len(axes.items)
    if axes.numbers is None:
        return x.shaped(unknown_shape(rank))
    result = list(x.shape)
    for axis in sorted(normal_axes(axes.numbers, rank)):
        result.insert(axis, 1)
    return moved(x, result)


@shape_rule("Transpose")
def transpose(n: Site) -> Facts:
    x = n.inputs[0]
    if x.shape is None:
        return x.shaped(unknown_shape(len(n.ints("perm"))) if n.has("perm") else None)
    perm = permutation(n.node, len(x.shape))
    return moved(x, [x.shape[axis] for axis in perm], lambda content: content.transpose(perm))


@shape_rule("Expand")
def expand(n: Site) -> Facts:
    x, target = n.inputs
    result = x.shaped(broadcast_shapes([x.shape, as_shape(target)]))
    return moved(x, result.shape, lambda content: np.broadcast_to(content, result.static_shape or ()))


@shape_rule("ConstantOfShape")
def constant_of_shape(n: Site) -> Facts:
    fill = of_tensor(n.node.attributes["value"].as_tensor()) if n.has("value") else holding(ir.DataType.FLOAT, 0.0)
    result = fill.shaped(as_shape(n.inputs[0]))
    return moved(fill, result.shape, lambda content: np.full(result.static_shape or (), content.item(), dtype=object))


@shape_rule("Concat")
def concat(n: Site) -> Facts:
    parts = n.inputs
    shapes = [part.shape for part in parts if part.shape is not None]
    if not shapes:
        return parts[0].shaped(None)
    axis = range(len(shapes[0]))[n.int("axis")]
    # onnxruntime does not compare the other sizes of an empty part, so such a part says nothing about them.
    result = [_common(column) for column in zip(*([s for s in shapes if 0 not in s] or shapes))]
    result[axis] = sum(shape[axis] for shape in shapes) if len(shapes) == len(parts) else fresh()
    joined = parts[0].shaped(result)
    if all(part.content is None for part in parts) or joined.items is None:
        return joined
    contents = [np.array(part.items, dtype=object).reshape(part.static_shape or ()) for part in parts]
    return holding(joined.dtype, np.concatenate(contents, axis))


def _common(equal_sizes: Sequence[Dim]) -> Dim:
    return next((size for size in equal_sizes if isinstance(size, int)), equal_sizes[0])


@shape_rule("Split")
def split(n: Site) -> list[Facts]:
    x, given, count = n.inputs[0], n.optional(1), len(n.node.outputs)
    if x.shape is None:
        return [x.shaped(None)] * count
    axis = range(len(x.shape))[n.int("axis")]
    sizes: Sequence[Dim]
    if given is not None:
        sizes = as_shape(given) or [fresh() for _ in range(count)]
    else:
        whole = x.shape[axis]
        each = dims.exact_quotient(whole, count) or dims.floor_quotient(whole + count - 1, count)
        sizes = [*[each] * (count - 1), whole - each * (count - 1)]
    return [x.shaped([*x.shape[:axis], size, *x.shape[axis + 1 :]]) for size in sizes]


@shape_rule("Slice")
def slice_(n: Site) -> Facts:
    x, starts, ends = n.inputs[:3]
    if x.shape is None or starts.items is None or ends.items is None:
        return x.shaped(unknown_shape(x.rank))
    given_axes, given_steps = n.optional(3), n.optional(4)
    axes = list(range(len(starts.items))) if given_axes is None else given_axes.numbers
    steps = [1] * len(starts.items) if given_steps is None else given_steps.items
    if axes is None or steps is None:
        return x.shaped(unknown_shape(x.rank))
    result, cuts, is_exact = list(x.shape), [slice(None)] * len(x.shape), True
    for axis, start, end, step in zip(axes, starts.items, ends.items, steps):
        whole = x.shape[axis]
        if all(isinstance(item, int) for item in (whole, start, end, step)):
            assert isinstance(whole, int)
            # ONNX clamps a start before the beginning to the first element, also when it walks backwards.
            cuts[axis] = slice(max(start, -whole), end, step)
            result[axis] = len(range(whole)[cuts[axis]])
            if step < 0 and end >= _TO_THE_END:  # Runtimes disagree on this one.
                result[axis], is_exact = fresh(), False
        else:
            result[axis], is_exact = _slice_length(whole, start, end, step), False
    return moved(x, result, lambda content: content[tuple(cuts)]) if is_exact else x.shaped(result)


def _slice_length(whole: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    if start is None or end is None or step is None:
        return fresh()
    if isinstance(end, int) and abs(end) >= _TO_THE_END:
        if (start, step) == (-1, -1) and end < 0:
            return whole
        end = whole if step == 1 and end > 0 else end
    start = 0 if step == 1 and start == -whole else start
    if step == 1 and all(map(dims.is_size, (start, end - start, whole - end))):
        return end - start
    return dims.derived("slice", whole, start, end, step)


@shape_rule("Gather")
def gather(n: Site) -> Facts:
    x, indices = n.inputs
    if x.shape is None or indices.shape is None:
        return x.shaped(None)
    axis = range(len(x.shape))[n.int("axis")]
    result = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    if (positions := indices.numbers) is None:
        return x.shaped(result)
    return moved(x, result, lambda content: content.take(np.array(positions, dtype=np.int64), axis))


@shape_rule("GatherElements")
def gather_elements(n: Site) -> Facts:
    x, indices = n.inputs
    return x.shaped(unknown_shape(x.rank) if indices.shape is None else indices.shape)


@shape_rule("Range")
def range_(n: Site) -> Facts:
    first = n.inputs[0]
    start, limit, delta = ((facts.items or [None])[0] for facts in n.inputs)
    if first.is_float or None in (start, limit, delta):
        return first.shaped([fresh()])
    if all(isinstance(item, int) for item in (start, limit, delta)):
        count = max(0, -((start - limit) // delta))
        return holding(first.dtype, range(start, limit, delta)) if count <= MAX_CONTENT else first.shaped([count])
    if delta == 1 and dims.is_size(limit - start):
        return first.shaped([limit - start])
    return first.shaped([dims.derived("range", start, limit, delta)])


@shape_rule("Tile")
def tile(n: Site) -> Facts:
    x, repeats = n.inputs
    counts = as_shape(repeats)
    if x.shape is None or counts is None:
        return x.shaped(unknown_shape(x.rank if counts is None else len(counts)))
    return x.shaped([dim * count for dim, count in zip(x.shape, counts)])


@shape_rule("Pad")
def pad(n: Site) -> Facts:
    x, pads, given_axes = n.inputs[0], n.inputs[1].items, n.optional(3)
    axes = list(range(x.rank or 0)) if given_axes is None else given_axes.numbers
    if x.shape is None or axes is None:
        return x.shaped(unknown_shape(x.rank))
    result, pads = list(x.shape), pads or [None] * 2 * len(axes)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        result[axis] = fresh() if before is None or after is None else result[axis] + before + after
    return x.shaped(result)
