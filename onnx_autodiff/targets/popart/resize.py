"""Resize, as a Gather or a matrix product along each axis. PopART's own lacks many modes, and misjudges sizes.

Coordinates are worked out in single precision, as onnxruntime does, so that both pick the same nearest element.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnx_autodiff.emit.arrays import move_axis, widened
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.targets.popart.registry import form
from onnx_autodiff.targets.popart.static import setting, sizes

_CROP = "tf_crop_and_resize"
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


@form("Resize")
def resize(n: Call) -> Tensor:
    x, rank = n.inputs[0], len(sizes(n.inputs[0]))
    axes = [axis % rank for axis in n.ints("axes", list(range(rank)))]
    before = [sizes(x)[axis] for axis in axes]
    scales, after = _scales_and_sizes(n, np.array(before, np.float32))
    crops = n.string("coordinate_transformation_mode") == _CROP
    region = setting(n.inputs[1], "region") if crops else [0] * len(axes) + [1] * len(axes)
    if before == after:
        return x
    if n.string("mode") != "nearest" and not x.facts.is_float:
        raise Unsupported("it interpolates between integers")
    is_outside = np.zeros([1] * rank, bool)
    for axis, size, length, scale, start, end in zip(axes, before, after, scales, region, region[len(axes) :]):
        if scale == 1:
            continue
        at = _coordinates(n, size, length, scale, np.float32(start), np.float32(end))
        is_outside = is_outside | ((at < 0) | (at > size - 1)).reshape(length, *[1] * (rank - axis - 1))
        if n.string("mode") == "nearest":
            nearest = _ROUNDINGS[n.string("nearest_mode")](at.astype(float))
            x = op.Gather(x, np.clip(nearest, 0, size - 1).astype(np.int64), axis=axis)
        else:
            x = move_axis(widened(move_axis(x, axis, -1)) @ _filter(n, at, size, float(scale)), -1, axis)
    x = x.cast(n.output.dtype)
    return op.Where(constant(is_outside), n.float("extrapolation_value"), x) if crops else x


def _scales_and_sizes(n: Call, before: Array) -> tuple[Array, list[int]]:
    given_scales, given_sizes = n.optional(2), n.optional(3)
    if given_sizes is None or sizes(given_sizes) == [0]:
        assert given_scales is not None
        scales: Array = np.array(setting(given_scales, "scales"), np.float32)
        return scales, [int(size) for size in scales * before]
    after, policy = setting(given_sizes, "sizes"), n.string("keep_aspect_ratio_policy")
    scales = np.array(after, np.float32) / before
    if policy == "stretch":
        return scales, after
    scales[:] = scales.min() if policy == "not_larger" else scales.max()
    return scales, [int(size + 0.5) for size in scales * before]


def _coordinates(n: Call, size: int, length: int, scale: np.float32, start: np.float32, end: np.float32) -> Array:
    """Where in the input each element of the result lies."""
    at = np.arange(length, dtype=np.float32)
    centred: Array = (at + 0.5) / scale - 0.5
    match n.string("coordinate_transformation_mode"):
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred if length > 1 else at
        case "half_pixel_symmetric":
            return size / 2 * (1 - length / (scale * size)) + (at + 0.5) / scale - 0.5
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (size - 1) / max(length - 1, 1)
        case "tf_crop_and_resize" if length > 1:
            return start * (size - 1) + at * (end - start) * (size - 1) / (length - 1)
        case "tf_crop_and_resize":
            return at + (start + end) / 2 * (size - 1)
        case unknown:
            raise Unsupported(f"it has the coordinate mode {unknown}")


def _filter(n: Call, at: Array, size: int, scale: float) -> Array:
    """[size, length]: the weight of each element in each result."""
    zoom, a = min(scale, 1) if n.int("antialias") else 1, n.float("cubic_coeff_a")
    reach = int(np.ceil(2 / zoom))
    taps = np.floor(at).astype(np.int64) + np.arange(-reach, reach + 1)[:, None]
    distance = np.abs(taps - at.astype(float)) * zoom
    if n.string("mode") == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        near, far = ((a + 2) * distance - a - 3) * distance**2 + 1, (((distance - 5) * distance + 8) * distance - 4) * a
        weights = np.select([distance <= 1, distance < 2], [near, far])
    inside = np.clip(taps, 0, size - 1)
    if n.int("exclude_outside") and (n.string("mode") == "cubic" or n.int("antialias")):
        weights = weights * (taps == inside)
    matrix, totals = np.zeros((size, len(at))), weights.sum(0)
    np.add.at(matrix, (inside, np.arange(len(at))), weights / np.where(totals == 0, 1, totals))
    return matrix
