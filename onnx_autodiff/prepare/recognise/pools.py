"""A MaxPool of a Relu."""

from __future__ import annotations

from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.prepare.recognise.matcher import Matcher, require


def pooled_relu(m: Matcher, y: Tensor) -> Tensor:
    """The two commute, and so do their gradients. After the pool, the Relu has far fewer elements."""
    pool, (rectified,) = m.node(y, "MaxPool"), m.inputs(y, "MaxPool")
    require(len(pool.outputs) == 1 and len(rectified.value.uses()) == 1)
    return op.Relu(op.MaxPool(*m.inputs(rectified, "Relu"), **pool.attributes))
