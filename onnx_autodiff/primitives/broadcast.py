"""SumTo, the transpose of broadcasting."""

from __future__ import annotations

import itertools

from onnx_autodiff.emit.arrays import dim, ones_vector, rank_of, reshape, same_shape, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.registry import guarded_lowering, lowering, primitive


def sum_to(g: Tensor, like: Tensor) -> Tensor:
    """Sum `g` over the axes along which `like` would be broadcast to it."""
    if same_shape(g, like):
        return g
    extra = (g.rank or 0) - (like.rank or 0)
    if g.shape and extra > 0 and g.shape[extra:] == like.shape:  # A bias, which has only one form.
        return op.ReduceSum(g, list(range(extra)), keepdims=0)
    return primitive("SumTo", g, like=like)


@lowering("SumTo")
def _axes_found_at_run_time(n: Call) -> Tensor:
    return _sum_where_sizes_differ(*n.inputs)


@guarded_lowering("SumTo")
def _known_ranks(n: Call) -> Tensor | None:
    if (found := _summed_where_sure(n)) is None:
        return None
    (g, unsure), sizes = found, n.inputs[1]
    return _sum_where_sizes_differ(g, sizes) if unsure else reshape(g, sizes)


def sum_over_fixed_axes(n: Call) -> Tensor | None:
    """A form for runtimes that cannot take axes at run time. On onnxruntime's CPU it can be forty times slower."""
    if (found := _summed_where_sure(n)) is None:
        return None
    (g, unsure), sizes = found, n.inputs[1]
    for axis in unsure:
        size, inner = op.Gather(sizes, [axis]), shape_of(g, axis + 1) if axis < -1 else vector()
        terms = op.Where(size == 1, dim(g, axis), 1)
        g = op.ReduceSum(reshape(g, shape_of(g, 0, axis), terms, size, inner), [axis - 1], keepdims=0)
    return reshape(g, sizes)


def _summed_where_sure(n: Call) -> tuple[Tensor, list[int]] | None:
    """Also the axes, counted from the end, whose symbolic size may turn out to be 1, and so to have been broadcast."""
    g = n.inputs[0]
    if g.shape is None or n.output.shape is None or len(n.output.shape) > len(g.shape):
        return None
    target = [*[1] * (len(g.shape) - len(n.output.shape)), *n.output.shape]
    differing = [axis for axis, size in enumerate(g.shape) if size != target[axis]]
    # onnxruntime is several times faster on one run of adjacent axes at a time.
    runs = itertools.groupby(reversed(range(len(target))), key=lambda axis: target[axis] == 1)
    for axes in (sorted(run) for is_summed, run in runs if is_summed):
        if set(axes) & set(differing):
            g = op.ReduceSum(g, axes)
    return g, [axis - len(target) for axis in differing if not isinstance(target[axis], int)]


def _sum_where_sizes_differ(g: Tensor, sizes: Tensor) -> Tensor:
    aligned = vector(ones_vector(rank_of(g) - shape_of(sizes)), sizes)
    axes = op.Squeeze(op.NonZero(~op.Equal(aligned, shape_of(g))), [0])
    return reshape(op.ReduceSum(g, axes, noop_with_empty_axes=1), sizes)
