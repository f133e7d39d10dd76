"""Whole layers that were recognised in a source."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import swap_last_axes
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.rules.registry import Grads, gradient_rule


@gradient_rule("OverRootMeanSquare", domain=PRIVATE_DOMAIN, wrt=[0], structural=[1])
def over_root_mean_square(n: Call, g: Tensor) -> Tensor:
    (_, root), y = n.inputs, n.output
    return (g - y * op.ReduceMean(g * y, [-1])) / root


@gradient_rule("SelfGated", domain=PRIVATE_DOMAIN, wrt=[0], structural=[1])
def self_gated(n: Call, g: Tensor) -> Tensor:
    (_, gate), y = n.inputs, n.output
    return g * (gate + y * (1 - gate) * n.float("slope"))


@gradient_rule("Attend", domain=PRIVATE_DOMAIN, wrt=[0, 1], structural=[2], broadcasts=True)
def attend(n: Call, g: Tensor) -> Grads:
    """A row's weights times their gradients sum to the same as its results times theirs, which are far fewer."""
    _, values, weights = n.inputs
    return weights * (g @ swap_last_axes(values) - op.ReduceSum(g * n.output, [-1])), swap_last_axes(weights) @ g


@gradient_rule("Pick", domain=PRIVATE_DOMAIN, wrt=[0], structural=[1, 2])
def pick(n: Call, g: Tensor) -> Tensor:
    _, log_probabilities, classes = n.inputs
    return op.ScatterElements(op.Exp(log_probabilities) * -g, classes, g, axis=n.int("axis"), reduction="add")
