"""3x3 convolutions by Winograd's minimal filtering, which needs up to four times fewer products.

Along one axis, a tile `d` of the image and a filter `w` give `Aᵀ((G w) * (Bᵀ d))`. Across channels, the product in the
middle is a matrix product. Both gradients use one transform of the result's gradient, so only the image is kept.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx_autodiff.emit.arrays import arange, as_matrix, count, dim, plus, reshape, transpose
from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.targets.onnxruntime.images.geometry import Axis, Form
from onnx_autodiff.targets.onnxruntime.images.layouts import CHANNELS_LAST, laid_out, restored
from onnx_autodiff.targets.onnxruntime.images.patches import gather_windows

_FEWEST_CHANNELS = 48  # Below that, the transforms cost more than they save.
# By the size of a tile of results. Points that are each other's inverses and near 1 round least.
_POINTS = {2: (0, 1, -1), 4: (0, 1.5, -1.5, 2 / 3, -2 / 3)}


class Winograd(Form):
    def applies(self) -> bool:
        geometry = self.geometry
        is_plain = all((a.kernel, a.stride, a.dilation) == (3, 1, 1) and a.before <= 2 for a in geometry.axes)
        is_large = min(geometry.channels, geometry.filters) >= _FEWEST_CHANNELS and self._shortest >= 4
        return is_plain and is_large and geometry.group == 1

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        (a, _, b), image, axes = _transforms(self._tile), laid_out(x, CHANNELS_LAST), self.geometry.axes
        # onnxruntime computes the later operand first. Were that the filters, it would hold those of every layer.
        filters = transpose(self._filters(as_matrix(w, 2)), [0, 2, 1])
        products = self._tiles(image, axes, b.T) @ filters
        y = self._image(products, axes, a.T, dim(image, 0))
        return restored(plus(y, bias), CHANNELS_LAST)

    def input_grad(self, g: Tensor, w: Tensor) -> Tensor:
        """A convolution by the flipped filter. Each tile is flipped instead, before and after."""
        a, image = _transforms(self._tile)[0], laid_out(g, CHANNELS_LAST)
        # Transforming the filters again costs little, and keeping them would take four times their memory.
        products = self._flipped_tiles(image) @ self._filters(after(as_matrix(w, 2), image))
        return restored(self._image(products, self._backwards, a.T[::-1], dim(image, 0)), CHANNELS_LAST)

    def weight_grad(self, g: Tensor, x: Tensor) -> Tensor:
        """`x` times the input's gradient is linear in the filters, so this is that form transposed."""
        a, filtering, _ = _transforms(self._tile)
        whole = [replace(axis, count=axis.size, before=0) for axis in self.geometry.axes]
        tiles = self._flipped_tiles(laid_out(g, CHANNELS_LAST))
        # onnxruntime holds a buffer whose size it knows until the next node of that size. The barrier hides the size.
        spread = after(self._tiles(laid_out(x, CHANNELS_LAST), whole, a[:, ::-1]), tiles)
        products = op.Flatten(transpose(tiles, [0, 2, 1]) @ spread)
        return reshape(op.Gemm(products, filtering, transA=1), self.geometry.weight_shape)

    @property
    def _backwards(self) -> list[Axis]:
        return [axis.reversed for axis in self.geometry.axes]

    def _flipped_tiles(self, g: Tensor) -> Tensor:
        return self._tiles(g, self._backwards, _transforms(self._tile)[2].T[:, ::-1])

    @property
    def _shortest(self) -> int:
        return min(axis.count for axis in self.geometry.axes)

    @property
    def _tile(self) -> int:
        """On a small image the filters' transform is most of the work, and a small tile keeps that small."""
        return 4 if self._shortest > 6 else 2

    def _filters(self, rows: Tensor) -> Tensor:
        """[points, filters, channels], from a row of taps for each filter and channel."""
        filtering = _transforms(self._tile)[1]
        return reshape(op.Gemm(filtering, rows, transB=1), len(filtering), self.geometry.weight_shape[:2])

    def _tiles(self, image: Tensor, axes: Sequence[Axis], transform: Array) -> Tensor:
        """[points, tiles, channels]"""
        side, tile = round(transform.shape[1] ** 0.5), self._tile
        tiling = [replace(axis, count=-(-axis.count // tile), kernel=side, stride=tile) for axis in axes]
        tiles = gather_windows(image, tiling, taps_first=True)
        points = op.MatMul(np.ascontiguousarray(transform), as_matrix(tiles, 2))
        return reshape(points, len(transform), count(tiles, 2, 5), dim(image, 3))

    def _image(self, products: Tensor, axes: Sequence[Axis], transform: Array, examples: Tensor) -> Tensor:
        tile, (down, across) = self._tile, (np.arange(axis.count) for axis in axes)
        tall, wide = (-(-axis.count // tile) for axis in axes)
        results = op.MatMul(np.ascontiguousarray(transform), as_matrix(products, 1))
        rows = reshape(results, tile * tile * dim(products, 1), dim(products, 2))
        within = constant(down[:, None] % tile * tile) + across % tile
        places = within * dim(products, 1) + (constant(down[:, None] // tile * wide) + across // tile)
        return op.Gather(rows, places + op.Unsqueeze(arange(examples) * (tall * wide), [1, 2]))


@functools.cache
def _transforms(tile: int) -> tuple[Array, Array, Array]:
    """For both axes at once."""
    a, filtering, b = (np.kron(matrix, matrix).astype(np.float32) for matrix in transforms_along(tile))
    return a, filtering, b


def transforms_along(tile: int) -> tuple[Array, Array, Array]:
    """A, G and B for one axis. They evaluate polynomials at the points and at infinity, and interpolate."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    return evaluation(tile), evaluation(3), np.linalg.inv(evaluation(tile + 2)).round(14)
