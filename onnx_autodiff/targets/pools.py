"""MaxPool's gradient without its Indices, which fail on every WebGPU provider, and without a scatter."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.emit.arrays import add_up, arange, count, positions, product, reshape, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.scopes import is_used


@dataclass(frozen=True)
class _Axis:
    """`windows` lie along an image of `size`, the first starting `before` it. `pitch` elements make one step."""

    size: Tensor
    pitch: Tensor
    windows: Tensor
    before: Tensor
    width: int
    stride: int
    dilation: int


def pool_and_search(n: Call) -> list[Tensor] | None:
    """The first of a window's largest elements is the one that is named."""
    if len(n.outputs) < 2 or not is_used(n.node.outputs[1]) or n.int("storage_order"):
        return None
    (x,), y = n.inputs, op.MaxPool.outputs([n.output.facts], *n.inputs, **n.node.attributes)[0]
    axes = list(axes_of(n, shape_of(x), shape_of(y)))
    rank, insides, origins, offsets = len(axes), [], [], []
    for index, a in enumerate(axes):
        starts = _on_axis(arange(a.windows) * a.stride - a.before, index, 2 * rank)
        steps = _on_axis(arange(vector(a.width)) * a.dilation, rank + index, 2 * rank)
        insides.append((starts + steps >= 0) & (starts + steps < a.size))
        origins.append(starts * a.pitch)
        offsets.append(steps * a.pitch)
    taps, origin, offset = math.prod(a.width for a in axes), add_up(origins), add_up(offsets)
    inside = reshape(functools.reduce(operator.and_, insides), count(y, 2), taps)
    places = op.Where(inside, reshape(origin + offset, count(y, 2), taps), 0)
    patches = op.Gather(reshape(x, count(x, 0, 2), count(x, 2)), places, axis=1)
    best = op.ArgMax(op.Where(inside, patches, -math.inf), axis=2, keepdims=0)
    images = op.Unsqueeze(arange(count(x, 0, 2)) * count(x, 2), [1])
    return [y, reshape(images + reshape(origin, count(y, 2)) + op.Gather(reshape(offset, taps), best), shape_of(y))]


def unpool_by_lookup(n: Call) -> Tensor:
    """Each element asks the few windows that reach it whether they chose it."""
    g, chosen, sizes = n.inputs
    axes, own = list(axes_of(n, sizes, shape_of(g))), positions(sizes)

    def reaching(index: int, a: _Axis) -> Iterator[Tensor]:
        last = op.Div(arange(a.size) + a.before, a.stride)
        for back in range((a.width - 1) * a.dilation // a.stride + 1):
            yield _on_axis(last - back, index, len(axes))

    def share(windows: tuple[Tensor, ...]) -> Tensor:
        exists = functools.reduce(operator.and_, [(w >= 0) & (w < a.windows) for w, a in zip(windows, axes)])
        places = op.Where(exists, add_up(w * product(shape_of(g)[3 + i :]) for i, w in enumerate(windows)), 0)
        seed, choice = (op.Gather(reshape(t, sizes[:2], count(g, 2)), places, axis=2) for t in (g, chosen))
        return op.Where(exists & (choice == own), seed, 0)

    return reshape(add_up(map(share, itertools.product(*itertools.starmap(reaching, enumerate(axes))))), sizes)


def axes_of(n: Call, sizes: Tensor, pooled: Tensor) -> Iterator[_Axis]:
    kernel, auto_pad = n.ints("kernel_shape"), n.string("auto_pad", "NOTSET")
    ones, pads = [1] * len(kernel), n.ints("pads", [0] * len(kernel)) if auto_pad != "VALID" else [0] * len(kernel)
    for axis, width, stride, dilation, pad in zip(
        itertools.count(2), kernel, n.ints("strides", ones), n.ints("dilations", ones), pads
    ):
        size, before = sizes[axis : axis + 1], vector(pad)
        if auto_pad.startswith("SAME"):  # onnxruntime pads as if the window were not dilated.
            total = (op.Div(size + stride - 1, stride) - 1) * stride + width - size
            before = op.Div(total + int(auto_pad == "SAME_LOWER"), 2)
        yield _Axis(size, product(sizes[axis + 1 :]), pooled[axis : axis + 1], before, width, stride, dilation)


def _on_axis(steps: Tensor, axis: int, rank: int) -> Tensor:
    return op.Unsqueeze(steps, np.delete(np.arange(rank), axis)) if rank > 1 else steps
