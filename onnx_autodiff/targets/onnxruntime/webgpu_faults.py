"""Respelling the nodes that a WebGPU provider gets wrong, or fails on.

JSEP is the provider in onnxruntime-web's default build. The default target avoids them too, since a user cannot
know to ask for another.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    dim,
    flat,
    flip,
    full,
    product,
    rank_of,
    reshape,
    reshape_like,
    same_shape,
    scalar,
    shape_of,
)
from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import if_else
from onnx_autodiff.emit.rewrite import Replacement, rewrite
from onnx_autodiff.emit.tensor import END, Tensor, op
from onnx_autodiff.graph.edit import copy_graph, graph_of
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import all_nodes, outermost, standard
from onnx_autodiff.primitives.registry import Form, lower_primitives
from onnx_autodiff.shapes.facts import Facts, Kind
from onnx_autodiff.targets.onnxruntime.jsep_sums import avoid_stale_lengths, summing_one_label
from onnx_autodiff.targets.opsets.layout import resize_every_axis, split_by_sizes

INT64 = ir.DataType.INT64  # No provider moves it, so the CPU does.


def avoid_webgpu_faults(model: ir.Model) -> None:
    ours = {operator: list(map(_if_ours, forms)) for operator, forms in _FORMS.items()}
    # JSEP reads the size to split from the inner shapes that a source declares, and we drop those.
    lower_primitives(model, ours | {"Split": [split_by_sizes]})
    avoid_stale_lengths(model)


def upload_scans_at_once(model: ir.Model) -> None:
    """Put each Scan of a fixed length in an If, as one of any other length already is.

    JSEP would upload its results only when they are read, into buffers that queued shaders still use. An If uploads
    them as it ends.
    """
    scans = [node for node in standard(all_nodes(model), "Scan") if is_ours(node)]
    rewrite(model, outermost(scans), "scan", _in_a_branch)


def _in_a_branch(n: Call) -> list[Tensor] | None:
    table, results = n.inputs[-1], [y.facts for y in n.outputs]
    if not isinstance((table.shape or [None])[0], int):
        return None
    length = op.Shape.outputs([Facts(INT64, (1,))], after(table, table), end=1)[0]  # Nothing can fold it.
    return if_else(
        scalar(length) > 0,
        lambda: op.Scan.outputs(results, *n.inputs, **{**n.node.attributes, "body": copy_graph(n.graph("body"))}),
        lambda: [full([0] * (y.rank or 0), 0, y.dtype) for y in results],
        results,
    )


def _if_ours(form: Form) -> Form:
    def guarded(n: Call) -> Replacement:
        return form(n) if is_ours(n.node) and n.output.dtype != INT64 else None

    return guarded


def _with_axes(n: Call) -> Tensor | None:
    """Without them, JSEP's Slice wants bounds for every axis."""
    if n.optional(3) is not None or (n.output.rank == 1 and n.optional(4) is None):
        return None
    axes = arange(dim(n.inputs[1], 0)).cast(n.inputs[1].dtype)
    return op.Slice.outputs([n.output.facts], *n.inputs[:3], axes, n.optional(4))[0]


def _backwards_by_gather(n: Call) -> Tensor | None:
    """Going backwards, JSEP's Slice never reaches the first element."""
    x, axes, steps = n.inputs[0], n.optional(3), n.optional(4)
    if axes is None or steps is None or not (axes.numbers and steps.numbers) or min(steps.numbers) > 0:
        return None
    for index, axis in enumerate(axes.numbers):
        start, end, step = (bound[index : index + 1].cast(INT64) for bound in (*n.inputs[1:3], steps))
        places, is_flip = arange(size := dim(x, axis)), start.numbers == step.numbers == [-1] and end.numbers == [-END]
        x = op.Gather(x, size - 1 - places if is_flip else op.Slice(places, start, end, [0], step), axis=axis)
    return x


def _forwards_between_flips(n: Call) -> Tensor | None:
    """JSEP's shader for a reversed CumSum does not compile, and all that is queued with it gives zeros."""
    if not n.int("reverse"):
        return None
    (x, axis), sizes = n.inputs, shape_of(n.inputs[0])
    at = reshape(axis.cast(INT64), 1) % rank_of(x)
    columns = reshape(x, product(sizes[:at]), sizes[at : at + 1], product(sizes[at + 1 :]))
    return reshape_like(flip(op.CumSum(flip(columns, 1), 1, exclusive=n.int("exclusive")), 1), x)


def _by_flat_indices(n: Call) -> Tensor | None:
    """Nor does that of a Gather whose indices have more than four axes."""
    (x, indices), axis = n.inputs, n.int("axis")
    if (indices.rank or 0) <= 4 or not x.rank:
        return None
    axis %= x.rank
    rows = op.Gather(x, flat(indices), axis=axis)
    return reshape(rows, shape_of(x, 0, axis), shape_of(indices), shape_of(x, axis + 1))


def _as_a_view(n: Call) -> Tensor | None:
    """JSEP leaves Identity to the CPU, so a body would upload its own input, into a buffer that is still in use."""
    (x,), graph = n.inputs, graph_of(n.node)
    is_saved = x.value in graph.inputs and len(x.value.uses()) > 1 and n.output.value.is_graph_output()
    if not is_saved or current_builder().is_in_main_graph or not x.facts.is_float or x.facts.kind is not Kind.TENSOR:
        return None
    return op.Reshape(x, shape_of(x)) if x.facts.static_shape and min(x.facts.static_shape) else None


def _with_a_deeper_condition(n: Call) -> Tensor | None:
    """JSEP keeps one shader for a Where of given ranks, though it needs another where the shapes differ."""
    (condition, a, b), rank = n.inputs, n.output.rank
    if not rank or any(x.rank != rank for x in n.inputs) or (same_shape(a, b) and same_shape(a, condition)):
        return None
    return op.Squeeze.outputs([n.output.facts], op.Where(op.Unsqueeze(condition, [0]), a, b), [0])[0]


def _with_pads(n: Call) -> Tensor | None:
    """Left to itself, JSEP gives a convolution along one axis the pads for two."""
    if n.has("pads") or n.output.rank != 3 or n.string("auto_pad") != "NOTSET":
        return None
    return op.Conv.outputs([n.output.facts], *n.inputs, **n.node.attributes, pads=[0, 0])[0]


def _evenly_padded(n: Call) -> Tensor | None:
    """JSEP's ConvTranspose takes the mean of an axis's two pads, rounded down, for the first."""
    pads = n.ints("pads", [])
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if all(last - first in (0, 1) for first, last in zip(before, after)):
        return None
    strides, extra = n.ints("strides", [1] * len(before)), n.ints("output_padding", [0] * len(before))
    extra = [more + first - last for more, first, last in zip(extra, before, after)]
    if all(0 <= more < stride for more, stride in zip(extra, strides)):
        return op.ConvTranspose(*n.inputs, **{**n.node.attributes, "pads": before * 2, "output_padding": extra})
    common = list(map(min, before, after))
    whole = op.ConvTranspose(*n.inputs, **{**n.node.attributes, "pads": common * 2})
    starts, ends = ([pad - cut for pad, cut in zip(side, common)] for side in (before, after))
    return op.Slice(whole, starts, [-end or END for end in ends], list(range(2, 2 + len(before))))


def _channel_by_channel(n: Call) -> Tensor | None:
    """Both providers misread the weights of a ConvTranspose in which an even number of channels make one."""
    (x, w, *bias), group = n.inputs, n.int("group")
    match w.shape:
        case (int(channels), 1, *_) if not bias and channels // group % 2 == 0 and (group > 1 or channels == 2):
            parts = op.ConvTranspose(x, w, **{**n.node.attributes, "group": channels})
            by_group = reshape(parts, dim(x, 0), group, channels // group, shape_of(parts, 2))
            return op.ReduceSum(by_group, [2], keepdims=0)
    return None


_FORMS: dict[str, list[Form]] = {
    "Slice": [_with_axes, _backwards_by_gather],
    "CumSum": [_forwards_between_flips],
    "Gather": [_by_flat_indices],
    "Einsum": [summing_one_label],
    "Identity": [_as_a_view],
    "Where": [_with_a_deeper_condition],
    "Conv": [_with_pads],
    "ConvTranspose": [_evenly_padded, _channel_by_channel],
    "Resize": [resize_every_axis],  # JSEP fails on `axes`.
}
