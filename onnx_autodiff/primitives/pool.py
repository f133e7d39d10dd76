"""Unpool, the transpose of reading the elements that a MaxPool chose."""

from __future__ import annotations

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.marks import TAKES_FINITE
from onnx_autodiff.graph.scopes import producer_of
from onnx_autodiff.primitives.registry import lowering, primitive
from onnx_autodiff.primitives.scatter import add_at_positions


def unpool(g: Tensor, positions: Tensor, pool: Call) -> Tensor:
    """It keeps the pool's attributes: a target that cannot scatter needs to know where each window lies."""
    result = primitive("Unpool", g, positions, like=pool.inputs[0], **pool.node.attributes)
    if pool.is_finite:
        producer_of(result.value).meta[TAKES_FINITE] = True
    return result


@lowering("Unpool")
def _by_scatter(n: Call) -> Tensor:
    return add_at_positions(*n.inputs)
