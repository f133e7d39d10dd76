"""Running sums and products, and Range."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import arange, count, reshape_like
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.rules.registry import Grads, gradient_rule


@gradient_rule("CumSum", wrt=[0])
def cumulative_sum(n: Call, g: Tensor) -> Tensor:
    return op.CumSum(g, n.inputs[1], exclusive=n.int("exclusive"), reverse=not n.int("reverse"))


@gradient_rule("CumProd", wrt=[0])
def cumulative_product(n: Call, g: Tensor) -> Tensor:
    """As for ReduceProd: the product of the other factors, without dividing by a zero."""
    x, axis = n.inputs
    is_zero = op.Equal(x, 0)
    nonzero, zeros = op.Where(is_zero, 1, x), is_zero.cast(x.dtype)
    rest = g * op.CumProd(nonzero, axis, **n.node.attributes)
    zeros_so_far, their_sum = (op.CumSum(t, axis, **n.node.attributes) for t in (zeros, x * zeros))
    alone, paired = (rest * op.Equal(zeros_so_far, number).cast(x.dtype) for number in (1, 2))
    at_zero = cumulative_sum(n, alone + paired * their_sum) - cumulative_sum(n, paired) * x
    return op.Where(is_zero, at_zero, cumulative_sum(n, g * n.output) / nonzero)


@gradient_rule("Range", wrt=[0, 2], structural=[1])
def range_(n: Call, g: Tensor) -> Grads:
    start, _, delta = n.inputs
    steps = arange(count(n.output)).cast(g.dtype)
    return reshape_like(op.ReduceSum(g), start), reshape_like(op.ReduceSum(g * steps), delta)
