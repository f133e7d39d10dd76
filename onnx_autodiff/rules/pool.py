"""Pooling."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import count, divide_by_count, expand, shape_of
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.scatter import add_at_positions
from onnx_autodiff.rules.registry import gradient_rule


@gradient_rule("MaxPool")
def max_pool(n: Call, g: Tensor) -> Tensor:
    """The first of a window's largest elements takes the gradient."""
    (x,) = n.inputs
    if n.int("storage_order"):
        _, positions = op.MaxPool.outputs(2, x, **{**n.node.attributes, "storage_order": 0})
    else:
        positions = n.extra_output(1)
    return add_at_positions(g, positions, shape_of(x))


@gradient_rule("GlobalAveragePool")
def global_average_pool(n: Call, g: Tensor) -> Tensor:
    (x,) = n.inputs
    return expand(divide_by_count(g, count(x, 2)), x)
