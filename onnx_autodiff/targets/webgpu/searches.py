"""ArgMax in floats, since nothing on the device can compute with the int64 that it gives."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import along, arange, dim, scalar, widened
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.checks import checked
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.marks import is_ours


def search_by_comparing(n: Call) -> Tensor | None:
    """A float counts exactly up to 2**24."""
    (x,), axis = n.inputs, n.int("axis")
    if not is_ours(n.node) or n.int("select_last_index") or not x.facts.is_float:
        return None
    x, length = widened(x), dim(x, axis)
    x = checked(x, length <= 2**24, "An axis is too long to search on WebGPU. Leave out --target")
    places = along(arange(length), axis, x).cast(x.dtype)
    candidates = op.Where(x == op.ReduceMax(x, [axis]), places, scalar(length - 1).cast(x.dtype))
    return op.ReduceMin(candidates, [axis], keepdims=n.int("keepdims")).cast(n.output.dtype)
