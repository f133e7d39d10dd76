"""The sizes of one convolution, and what a form of it must provide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.emit.arrays import flip, transpose
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.conv import Windows

# Along one axis. The forms store tables that grow with these, and a small file may declare any size.
_LARGEST, _MOST_TAPS = 1 << 13, 64


@dataclass(frozen=True)
class Axis:
    """`count` windows lie along an image of `size`, the first starting `before` it."""

    size: int
    count: int
    kernel: int
    stride: int
    dilation: int
    before: int

    @property
    def after(self) -> int:
        return max((self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1 - self.size - self.before, 0)

    @property
    def reversed(self) -> Axis:
        """For a stride of 1: the windows over the results that each read one place of the image."""
        return replace(self, size=self.count, count=self.size, before=(self.kernel - 1) * self.dilation - self.before)


@dataclass(frozen=True)
class Geometry:
    channels: int
    filters: int
    group: int
    rows: Axis
    columns: Axis

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    @property
    def weight_shape(self) -> list[int]:
        return [self.filters, self.channels // self.group, self.rows.kernel, self.columns.kernel]

    @property
    def is_reversible(self) -> bool:
        """Whether the input's gradient is a Conv too. That shares its work among threads better than ConvTranspose."""
        meet_the_image = all(a.reversed.before >= 0 and a.count <= a.size + a.before for a in self.axes)
        return meet_the_image and self.group == self.rows.stride == self.columns.stride == 1

    def convolve(self, x: Tensor, w: Tensor) -> Tensor:
        return _convolve(x, w, self.axes, self.group)

    def convolve_back(self, g: Tensor, w: Tensor) -> Tensor:
        flipped = flip(flip(transpose(w, [1, 0, 2, 3]), 2), 3)
        return _convolve(g, flipped, [axis.reversed for axis in self.axes], self.group)


class Form:
    """One way to compute a convolution and its gradients. A method returns None to leave that one as it is."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    def applies(self) -> bool:
        raise NotImplementedError

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor | None:
        return None

    def input_grad(self, g: Tensor, w: Tensor) -> Tensor | None:
        return None

    def weight_grad(self, g: Tensor, x: Tensor) -> Tensor | None:
        return None


def geometry_of(x: Tensor, w: Tensor, y: Tensor, windows: Windows) -> Geometry | None:
    """None unless all but the batch size is known."""
    kernel, pads = w.facts.static_shape, windows.pads_before.numbers
    image, result = (t.facts.shaped(t.shape and t.shape[2:]).static_shape for t in (x, y))
    if x.dtype != ir.DataType.FLOAT or x.rank != 4 or not (kernel and image and result and pads):
        return None
    if min(*kernel, *image, *result) < 1 or min(pads) < 0:
        return None
    if max(*image, *result, *windows.strides, *windows.dilations, *pads) > _LARGEST or max(kernel[2:]) > _MOST_TAPS:
        return None
    rows, columns = map(Axis, image, result, kernel[2:], windows.strides, windows.dilations, pads)
    return Geometry(kernel[1] * windows.group, kernel[0], windows.group, rows, columns)


def _convolve(x: Tensor, w: Tensor, axes: Sequence[Axis], group: int) -> Tensor:
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    pads = [*(axis.before for axis in axes), *(axis.after for axis in axes)]
    return op.Conv(x, w, group=group, strides=strides, dilations=dilations, pads=pads)
