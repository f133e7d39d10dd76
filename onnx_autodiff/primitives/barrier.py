"""A copy that onnxruntime can neither see through nor make early."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import shape_of
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.registry import lowering, primitive
from onnx_autodiff.shapes.facts import Facts, unknown_shape


def after(x: Tensor, earlier: Tensor) -> Tensor:
    """`x`, but only once `earlier` has been computed."""
    return primitive("After", x, earlier, like=x)


@lowering("After")
def _reshape_by_nothing(n: Call) -> Tensor:
    """An empty slice of `earlier` joins the sizes. Its length is left unknown, or our own folding would drop it."""
    x, earlier, _ = n.inputs
    some = Facts(earlier.dtype, unknown_shape(1))
    (nothing,) = op.Slice.outputs([some], op.Reshape(earlier, [-1]), [0], [0])
    sizes = op.Concat(shape_of(x), nothing.cast(ir.DataType.INT64), axis=0)
    return op.Reshape.outputs([x.facts.without_content()], x, sizes, allowzero=1)[0]
