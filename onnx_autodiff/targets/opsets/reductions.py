"""Forms of the operators that work along axes, for opsets in which those had to be attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnx_autodiff.emit.arrays import arange, count, move_axis, ones_vector, product, rank_of, reshape, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import Operator, Tensor, constant, op
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.graph.traits import REDUCTIONS
from onnx_autodiff.primitives.broadcast import sum_over_fixed_axes
from onnx_autodiff.targets.opsets.registry import before

# What happens to each element first, and to the sum afterwards.
_SUMS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "ReduceL1": (op.Abs, op.Identity),
    "ReduceL2": (lambda x: x * x, op.Sqrt),
    "ReduceLogSum": (op.Identity, op.Log),
    "ReduceSumSquare": (lambda x: x * x, op.Identity),
}


@before(13, "ReduceSum")
@before(18, *(name for name in REDUCTIONS if name != "ReduceSum"))
def reduction(n: Call) -> Tensor | None:
    x, axes, is_idle_without_axes = n.inputs[0], n.optional(1), n.int("noop_with_empty_axes")
    axes = vector() if axes is None else axes
    if axes.numbers is not None and not is_idle_without_axes:
        return None
    if axes.numbers:
        return Operator(n.node.op_type)(x, axes, keepdims=n.int("keepdims"))
    if n.node.op_type in _SUMS:
        first, last = _SUMS[n.node.op_type]
        return last(op.ReduceSum(first(x), axes, **n.node.attributes))
    return reduced_axis_by_axis(n)


def reduced_axis_by_axis(n: Call) -> Tensor:
    """For axes that are known only at run time. Each in turn becomes the middle one of three."""
    x, axes = n.inputs[0], n.optional(1)
    axes = vector() if axes is None else axes % op.Max(rank_of(x), 1)
    if not n.int("noop_with_empty_axes") and not axes.facts.items:
        axes = vector(axes, arange(op.Where(count(axes) == 0, rank_of(x), 0)))

    def reduced(y: Tensor, index: Tensor) -> Tensor:
        axis, sizes = op.Gather(axes, reshape(index, 1)), shape_of(y)
        outer, inner = sizes[:axis], sizes[axis + 1 :]
        in_three_axes = reshape(y, product(outer), op.Gather(sizes, axis), product(inner))
        return reshape(Operator(n.node.op_type)(in_three_axes, [1]), outer, 1, inner)

    if axes.facts.items is not None:
        y = functools.reduce(reduced, map(constant, range(len(axes.facts.items))), x)
    else:
        (y,), _ = loop(count(axes), [x], lambda i, ys: ([reduced(ys[0], i)], []), [x.facts.shaped(None)])
    if n.int("keepdims"):
        return y
    marked = op.ScatterElements(shape_of(x), axes, -ones_vector(count(axes)))
    return reshape(y, op.Compress(marked, marked >= 0, axis=0))


@before(13, "Softmax", "LogSoftmax", "Hardmax")
def along_the_last_axis(n: Call) -> Tensor | None:
    """They used to work on all the axes from `axis` on, as one."""
    (x,), axis = n.inputs, n.int("axis")
    if axis == -1 or axis + 1 == x.rank:
        return None
    return move_axis(Operator(n.node.op_type)(move_axis(x, axis, -1), axis=-1), -1, axis)


before(13, f"{PRIVATE_DOMAIN}.SumTo")(sum_over_fixed_axes)
