"""Taking the rows that matter out of a matrix, and putting them back.

`chosen` lists those rows. `slots` has each row's place in that list, and the list's length for any other row.
"""

from __future__ import annotations

from onnx_autodiff.emit.arrays import dim, full, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.primitives.registry import lowering, private
from onnx_autodiff.shapes.facts import Facts
from onnx_autodiff.shapes.infer import Site, shape_rule


def pack(x: Tensor, chosen: Tensor, slots: Tensor) -> Tensor:
    return private("Pack", x, chosen, slots)


def unpack(packed: Tensor, chosen: Tensor, slots: Tensor) -> Tensor:
    """Only for a reader to which the other rows make no difference, and which so gives them no gradient."""
    return private("Unpack", packed, slots, chosen)


def among_zeros(packed: Tensor, slots: Tensor) -> Tensor:
    return op.Gather(op.Concat(packed, full(vector(1, shape_of(packed, 1)), 0, packed.dtype), axis=0), slots)


@shape_rule(f"{PRIVATE_DOMAIN}.Pack", f"{PRIVATE_DOMAIN}.Unpack")
def _a_row_for_each_index(n: Site) -> Facts:
    x, indices, _ = n.inputs
    return x.shaped(x.shape and indices.shape and (*indices.shape, *x.shape[1:]))


@lowering("Pack")
def _pack(n: Call) -> Tensor:
    return op.Gather(*n.inputs[:2])


@lowering("Unpack")
def _unpack(n: Call) -> Tensor:
    """The other rows repeat a real one. Zeros might make a NaN, as in a division by a row's length."""
    packed, slots, chosen = n.inputs
    return op.Gather(packed, op.Min(slots, dim(chosen, 0) - 1))
