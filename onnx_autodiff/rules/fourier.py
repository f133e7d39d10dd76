"""The discrete Fourier transform. Its transpose is its inverse, but for a factor."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    dim,
    ones_vector,
    pad_or_crop,
    rank_of,
    reshape,
    reshape_like,
    shape_of,
    vector,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.checks import checked
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.rules.registry import gradient_rule


@gradient_rule("DFT", wrt=[0])
def dft(n: Call, g: Tensor) -> Tensor:
    x, given_length, given_axis = n.inputs[0], n.optional(1), n.optional(2)
    axis = (vector(-2) if given_axis is None else reshape(given_axis, 1)) % rank_of(x)
    size, results = (op.Gather(shape_of(t), axis) for t in (x, n.output))
    if n.int("inverse"):
        length, bins = results, results // 2 + 1 if n.int("onesided") else results
        if n.int("onesided") and given_length is not None:
            surplus = "has more bins than its length needs, which onnxruntime computes wrongly"
            if (size <= bins).numbers == [False]:
                raise Unsupported(f"it {surplus}")
            g = checked(g, size <= bins, f"DFT '{origin_of(n.node)}' {surplus}")
        back = op.DFT(g, None, given_axis, onesided=n.int("onesided")) / length.cast(g.dtype)
        if n.int("onesided"):
            # Each bin stands for its mirror image too, unless it is its own. For an even length, onnxruntime takes
            # the last bin that it is given for such a one.
            k = arange(bins)
            copies = 1 + ((k > 0) & (k < size - 1 + length % 2)).cast(g.dtype)
            back = back * reshape(copies, bins, ones_vector(rank_of(x) - axis - 1))
    else:
        length = bins = size if given_length is None else reshape(given_length.cast(ir.DataType.INT64), 1)
        spectrum = op.Pad(g, vector(0, length - results), None, axis)
        back = op.DFT(spectrum, None, given_axis, inverse=1) * length.cast(g.dtype)
    # The input was cut or padded to the length, and may have had no imaginary part.
    return reshape_like(pad_or_crop(back, vector(0, 0, size - bins, dim(x, -1) - 2), vector(axis, -1)), x)
