"""Operators that read or write elements by index."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import shape_of
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.scatter import add_elements, route_back, scatter_add
from onnx_autodiff.rules.registry import gradient_rule


@gradient_rule("Gather", wrt=[0])
def gather(n: Call, g: Tensor) -> Tensor:
    data, indices = n.inputs
    return scatter_add(g, indices, like=data, axis=n.int("axis"))


@gradient_rule("GatherElements", wrt=[0])
def gather_elements(n: Call, g: Tensor) -> Tensor:
    data, indices = n.inputs
    return add_elements(shape_of(data), indices, g, axis=n.int("axis"))


@gradient_rule("GatherND", wrt=[0])
def gather_nd(n: Call, g: Tensor) -> Tensor:
    data, indices = n.inputs
    return route_back(g, data, lambda positions: op.GatherND(positions, indices, batch_dims=n.int("batch_dims")))
