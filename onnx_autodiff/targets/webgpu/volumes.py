"""The input's gradient of a convolution along three axes, for which no provider has a ConvTranspose."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import along, arange, dim, reshape, shape_of, transpose
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.conv import operands_of


def input_grad_by_conv(n: Call) -> Tensor | None:
    """A convolution with the weights flipped, over the gradient with zeros between and around its elements."""
    g, w, windows, sizes = operands_of(n)
    if len(windows.axes) != 3:
        return None
    for index, axis in enumerate(windows.axes):
        stride, reach = windows.strides[index], (dim(w, axis) - 1) * windows.dilations[index]
        starts = arange(sizes[axis : axis + 1] + reach) + windows.pads_before[index : index + 1] - reach
        window = op.Div(starts, stride)
        exists = (window * stride == starts) & (starts >= 0) & (window < dim(g, axis))
        g = op.Where(along(exists, axis, g), op.Gather(g, op.Where(exists, window, 0), axis=axis), 0)
        w = op.Gather(w, dim(w, axis) - 1 - arange(dim(w, axis)), axis=axis)
    groups, filters, kernel = windows.group, dim(w, 0) // windows.group, shape_of(w, 2)
    swapped = transpose(reshape(w, groups, filters, dim(w, 1), kernel), [0, 2, 1, 3, 4, 5])
    return op.Conv(g, reshape(swapped, sizes[1:2], filters, kernel), dilations=windows.dilations, group=groups)
