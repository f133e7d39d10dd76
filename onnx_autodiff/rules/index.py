"""Operators that read or write elements by index."""

from __future__ import annotations

from collections.abc import Callable

from onnx_autodiff.emit.arrays import arange, count, dim, flat, positions, product, reshape, reshape_like, shape_of
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.primitives.rows import among_zeros, pack
from onnx_autodiff.primitives.scatter import add_elements, scatter_add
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
    leading = dim(indices, -1) + n.int("batch_dims")
    indexed, rest = shape_of(data)[:leading], shape_of(data)[leading:]
    rows = flat(op.GatherND(positions(indexed), indices, batch_dims=n.int("batch_dims")))
    table = reshape(data, product(indexed), product(rest))
    return reshape_like(scatter_add(reshape(g, count(rows), product(rest)), rows, like=table, axis=0), data)


@gradient_rule("TopK", wrt=[0])
def top_k(n: Call, g: Tensor) -> Tensor:
    return add_elements(shape_of(n.inputs[0]), n.extra_output(1), g, axis=n.int("axis"))


@gradient_rule("Compress", wrt=[0])
def compress(n: Call, g: Tensor) -> Tensor:
    return _selected(n, g, lambda size: op.Compress(arange(size), n.inputs[1], axis=0))


@gradient_rule("Unique")
def unique(n: Call, g: Tensor) -> Tensor:
    """The first of equal elements takes the gradient."""
    return _selected(n, g, lambda _: n.extra_output(1))


@gradient_rule("OneHot", wrt=[2], structural=[0, 1])
def one_hot(n: Call, g: Tensor) -> Tensor:
    indices, depth, values = n.inputs
    is_on = op.OneHot(indices, depth, constant([0, 1], values.dtype), axis=n.int("axis"))
    return op.Concat(*(op.ReduceSum(flat(g * where)) for where in (1 - is_on, is_on)), axis=0)


def _selected(n: Call, g: Tensor, indices_among: Callable[[Tensor], Tensor]) -> Tensor:
    """The transpose of choosing slices along the axis, or elements if there is no axis."""
    x, axis = n.inputs[0], n.int("axis", 0)
    source = x if n.has("axis") else flat(x)
    return reshape_like(scatter_add(g, indices_among(dim(source, axis)), like=source, axis=axis), x)


@gradient_rule("Pack", domain=PRIVATE_DOMAIN, wrt=[0])
def pack_rows(n: Call, g: Tensor) -> Tensor:
    return among_zeros(g, n.inputs[2])


@gradient_rule("Unpack", domain=PRIVATE_DOMAIN, wrt=[0])
def unpack_rows(n: Call, g: Tensor) -> Tensor:
    _, slots, chosen = n.inputs
    return pack(g, chosen, slots)
