"""Forms of the operators that only move elements about."""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import flip, full, reshape, scalar, transpose
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import END, Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import is_used
from onnx_autodiff.graph.traits import RESHAPES
from onnx_autodiff.targets.popart.folding import LARGEST_RESULT
from onnx_autodiff.targets.popart.indices import note_bound, steps_along
from onnx_autodiff.targets.popart.registry import form
from onnx_autodiff.targets.popart.static import axis_of, is_known_at_import, known, setting, sizes


def cut(x: Tensor, axis: int, start: int, end: int) -> Tensor:
    return x if (start, end) == (0, sizes(x)[axis]) else op.Slice(x, [start], [end], [axis])


def padded(x: Tensor, axis: int, before: int, after: int, fill: Tensor | float = 0) -> Tensor:
    """A negative amount crops."""
    shape = sizes(x)
    value = scalar(fill) if isinstance(fill, Tensor) else constant(fill, x.dtype)
    head, tail = (op.Expand(value, [*shape[:axis], max(size, 0), *shape[axis + 1 :]]) for size in (before, after))
    return cut(op.Concat(head, x, tail, axis=axis), axis, max(-before, 0), max(before, 0) + shape[axis] + after)


def spaced(x: Tensor, axis: int, step: int) -> Tensor:
    """`x`, with zeros between its elements so that they lie `step` apart."""
    shape = sizes(x)
    if step == 1 or shape[axis] == 1:
        return x
    rows = padded(op.Unsqueeze(x, [axis + 1]), axis + 1, 0, step - 1)
    return cut(
        reshape(rows, shape[:axis], shape[axis] * step, shape[axis + 1 :]), axis, 0, (shape[axis] - 1) * step + 1
    )


@form(*RESHAPES, "Expand", "Tile")
def idle(n: Call) -> Tensor | None:
    return n.inputs[0] if n.inputs[0].shape == n.output.shape and _are_known(n) else None


def _are_known(n: Call) -> bool:
    """Inference can tell some shapes from an input's length alone, but PopART reads its numbers."""
    return all(known(x) is not None for x in n.inputs[1:])


@form("ConstantOfShape")
def constant_of_shape(n: Call) -> Tensor:
    fill = n.node.attributes["value"].as_tensor().numpy() if n.has("value") else np.zeros(1)
    return op.Expand(constant(fill.reshape(()), n.output.dtype), sizes(n.output))


@form("Range")
def range_(n: Call) -> Tensor | None:
    """One that is too long to fold, such as the positions of a dropout mask, is the outer sum of two short ones."""
    (start, _, delta), count = n.inputs, (n.output.facts.static_shape or (0,))[0]
    if count <= LARGEST_RESULT:
        return None
    low = np.arange(math.isqrt(count) + 1)
    square = (start + delta * (len(low) * low[:, None])) + delta * low
    return cut(reshape(square, len(low) ** 2), 0, 0, count)


@form("Concat")
def concat(n: Call) -> Tensor | None:
    parts = [x for x in n.inputs if 0 not in sizes(x)]
    if len(parts) == 1:
        return parts[0]
    return None if len(parts) == len(n.inputs) else op.Concat(*parts, axis=n.int("axis"))


@form("Split")
def split(n: Call) -> list[Tensor] | None:
    axis = axis_of(n)
    lengths = [sizes(y)[axis] for y in n.outputs]
    if 0 not in lengths and known(n.inputs[0]) is None and all(is_used(y.value) for y in n.outputs):
        return None
    return [cut(n.inputs[0], axis, *ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def chosen_by_slice(whole: list[int], *bounds: Tensor | None) -> dict[int, range]:
    """The elements that a Slice takes along each axis that it names."""
    starts, ends, axes, steps = (None if bound is None else setting(bound, "bounds") for bound in bounds)
    assert starts is not None and ends is not None
    chosen = {}
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        if step < 0 and end in (2**31 - 1, END):  # onnxruntime reads these as "to the far end" in either direction.
            end = -END
        chosen[axis % len(whole)] = range(whole[axis])[max(start, -whole[axis]) : end : step]
    return chosen


@form("Slice")
def slice_(n: Call) -> Tensor | None:
    """A step of 1 is kept, and one of -1 unless PopART would fold it. The others become a Gather."""
    x = n.inputs[0]
    chosen = chosen_by_slice(sizes(x), *map(n.optional, (1, 2, 3, 4)))
    steps = {taken.step for taken in chosen.values()}
    if n.output.facts.static_shape is not None and (
        steps == {1} or (steps <= {1, -1} and not is_known_at_import(x.value))
    ):
        return x if steps == {1} and x.shape == n.output.shape else None
    for axis, taken in chosen.items():
        if taken.step == 1 or not taken:
            x = cut(x, axis, taken.start, taken.start + len(taken))
        else:
            x = op.Gather(x, np.array(taken), axis=axis)
    return x


@form("onnx_autodiff.Unslice")
def unslice(n: Call) -> Tensor:
    g, whole = n.inputs[0], sizes(n.output)
    if 0 in sizes(g):
        return full(whole, 0, g.dtype)
    for axis, taken in chosen_by_slice(whole, *n.inputs[1:5]).items():
        g = spaced(flip(g, axis) if taken.step < 0 else g, axis, abs(taken.step))
        first, last = sorted((taken[0], taken[-1]))
        g = padded(g, axis, first, whole[axis] - last - 1)
    return g


def pads_by_axis(n: Call) -> dict[int, tuple[int, int]]:
    rank, pads, axes = len(sizes(n.inputs[0])), setting(n.inputs[1], "pads"), n.optional(3)
    named = range(rank) if axes is None else setting(axes, "axes")
    return {axis % rank: (before, after) for axis, before, after in zip(named, pads, pads[len(named) :])}


@form("Pad")
def pad(n: Call) -> Tensor | None:
    x, fill, mode, pads = n.inputs[0], n.optional(2), n.string("mode"), pads_by_axis(n)
    amounts = [amount for pair in pads.values() for amount in pair]
    is_plain_fill = fill is None or (known(fill) is not None and x.dtype == ir.DataType.FLOAT)
    if mode == "constant" and is_plain_fill and min(amounts) >= 0 < max(amounts) and 0 not in sizes(x):
        return None
    for axis, (before, after) in pads.items():
        if mode == "constant":
            x = padded(x, axis, before, after, 0 if fill is None else fill)
        elif before or after:
            kept = np.arange(max(-before, 0), sizes(x)[axis] - max(-after, 0))
            x = op.Gather(x, np.pad(kept, (max(before, 0), max(after, 0)), mode), axis=axis)  # type: ignore[call-overload]
    return x


@form("CenterCropPad")
def center_crop_pad(n: Call) -> Tensor:
    x, wanted = n.inputs[0], setting(n.inputs[1], "shape")
    for axis, size in zip(n.ints("axes", list(range(len(wanted)))), wanted):
        extra = size - sizes(x)[axis]
        x = padded(x, axis % len(sizes(x)), int(extra / 2), extra - int(extra / 2))
    return x


@form("EyeLike")
def eye_like(n: Call) -> Tensor:
    rows, columns = sizes(n.output)
    return constant(np.eye(rows, columns, n.int("k")), n.output.dtype)


@form("ReverseSequence")
def reverse_sequence(n: Call) -> Tensor:
    (x, lengths), time, batch = n.inputs, n.int("time_axis"), n.int("batch_axis")
    shape = sizes(x)
    steps = constant(steps_along(time, shape[time], len(shape)))
    ends = reshape(lengths, shape[batch], [1] * (len(shape) - batch - 1))
    sources = note_bound(op.Where(steps < ends, ends - 1 - steps, steps), shape[time])
    return op.GatherElements(x, op.Expand(sources, shape), axis=time)


@form("DepthToSpace", "SpaceToDepth")
def blocks(n: Call) -> Tensor:
    (x,), block, is_depth_first = n.inputs, n.int("blocksize"), n.string("mode", "DCR") == "DCR"
    gathers = n.node.op_type == "SpaceToDepth"
    wide, deep = (x, n.output) if gathers else (n.output, x)
    if len(sizes(x)) != 4:
        raise Unsupported("its input does not have four axes")
    split_up = [*sizes(wide)[:2], sizes(deep)[2], block, sizes(deep)[3], block]
    perm = [0, 3, 5, 1, 2, 4] if is_depth_first else [0, 1, 3, 5, 2, 4]
    if not gathers:
        split_up, perm = [split_up[axis] for axis in perm], np.argsort(perm).tolist()
    return reshape(transpose(reshape(x, split_up), perm), sizes(n.output))
