"""MaxPool's gradient where the windows tile a small image. onnxruntime takes ten times as long to give Indices.

Each place in a window has a rank, which falls from 0. The forward pass keeps the rank of each window's first largest
element, its *choice*, and the gradient goes to the place of that rank.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.graph.marks import TAKES_FINITE
from onnx_autodiff.graph.schemas import written_opset
from onnx_autodiff.graph.scopes import input_of, made_by, only_reader
from onnx_autodiff.shapes.facts import facts_of, set_facts
from onnx_autodiff.targets.onnxruntime.images.factors import POOLING, Factor, marked
from onnx_autodiff.targets.onnxruntime.images.geometry import Axis, Geometry

MOST_TAPS = 64  # The ranks are fractions of it, which are exact in any type.
_MOST_PIXELS = 64 * 64  # On larger images, the added passes over memory cost as much as Indices do.
_FIRST_OPSET = 11  # For this form of Resize


def unpool_by_comparing(model: ir.Model) -> None:
    if written_opset(model) < _FIRST_OPSET:
        return
    for unpool in [node for node in model.graph if TAKES_FINITE in node.meta]:
        pool = made_by(positions := input_of(unpool, 1), "MaxPool")
        if pool and only_reader(positions) and (geometry := _tiling(Call(pool, model))):
            tiles = _Tiles(geometry)
            rewrite(model, [pool], "grad", tiles.pool)
            set_facts(positions, facts_of(pool.outputs[0]))  # It now holds the choices.
            rewrite(model, [unpool], "grad", tiles.unpool)


class _Tiles:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry, self._kernel = geometry, [axis.kernel for axis in geometry.axes]

    def pool(self, n: Call) -> list[Tensor]:
        """The result waits for the choices, so that the input need not be kept."""
        (x,) = n.inputs
        choices = marked(self._choices, {Factor.INPUT: x, Factor.RESULT: (y := self._largest(x))}, self._geometry)
        return [after(y, choices), choices]

    def unpool(self, n: Call) -> Tensor:
        g, choices, _ = n.inputs
        return marked(self._routed, {Factor.FILTERS: choices, Factor.RESULT: g}, self._geometry)

    def _choices(self, x: Tensor, y: Tensor) -> Tensor:
        return self._largest(self._ranks() - (x < self._spread(y)).cast(x.dtype))

    def _routed(self, choices: Tensor, g: Tensor) -> Tensor:
        return self._spread(g) * op.Equal(self._spread(choices), self._ranks()).cast(g.dtype)

    def _largest(self, x: Tensor) -> Tensor:
        return op.MaxPool(x, kernel_shape=self._kernel, strides=self._kernel)

    def _ranks(self) -> Tensor:
        taps = np.arange(math.prod(self._kernel), dtype=np.float32).reshape(self._kernel)
        return op.Tile(constant(-taps / MOST_TAPS), [axis.count for axis in self._geometry.axes])

    def _spread(self, y: Tensor) -> Tensor:
        region, scales = (constant(numbers, y.dtype) for numbers in ([], [1, 1, *self._kernel]))
        return op.Resize(y, region, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _tiling(pool: Call) -> Geometry | None:
    (x,), kernel = pool.inputs, pool.ints("kernel_shape")
    image, result = (t.facts.shaped(t.shape and t.shape[2:]).static_shape for t in (x, pool.output))
    if x.dtype != ir.DataType.FLOAT or len(kernel) != 2 or not (image and result) or pool.ints("strides", []) != kernel:
        return None
    rows, columns = (Axis(size, count, width, width, 1, 0) for size, count, width in zip(image, result, kernel))
    is_dense = not any(pool.ints("pads", [])) and set(pool.ints("dilations", [1])) == {1}
    is_even = all(axis.size == axis.count * axis.kernel for axis in (rows, columns))
    is_small = 0 < math.prod(image) <= _MOST_PIXELS and math.prod(kernel) <= MOST_TAPS
    return Geometry(1, 1, POOLING, rows, columns) if is_dense and is_even and is_small else None
