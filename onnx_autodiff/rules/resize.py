"""Resize. Its many modes differ only in their taps, and those are measured by resizing a probe."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, dim, full, rank_of, reshape, reshape_like, shape_of, transpose, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.primitives.spread import spread
from onnx_autodiff.rules.registry import gradient_rule

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def _settings(node: ir.Node) -> list[int]:
    """Unless it takes the nearest element, the result moves smoothly with the region and the scales."""
    return [1, 2] if node.attributes.get_string("mode", "nearest") == "nearest" else []


@gradient_rule("Resize", wrt=[0], structural=_settings)
def resize(n: Call, g: Tensor) -> Tensor:
    x = n.inputs[0]
    axes = vector(n.ints("axes")) % rank_of(x) if n.has("axes") else arange(shape_of(_setting(n)[1]))

    def spread_along(entry: Tensor, g: Tensor) -> Tensor:
        axis = op.Gather(axes, entry)
        taps, weights = _measure(n, axes, entry)
        return spread(g, taps, weights, axis=axis, size=op.Gather(shape_of(x), axis), is_finite=n.is_finite)

    if axes.facts.items is None:
        (g,), _ = loop(
            shape_of(axes), [g], lambda i, carry: ([spread_along(reshape(i, 1), carry[0])], []), [g.facts.shaped(None)]
        )
    for entry in range(len(axes.facts.items or ())):
        if not _is_untouched(n, axes, entry):
            g = spread_along(vector(entry), g)
    return reshape_like(g, x)


def taps_along(n: Call, axes: Tensor, entry: int) -> tuple[Tensor, Tensor] | None:
    """For each result along one of the `axes`: the elements that it reads, and their weights. None for a copy."""
    return None if _is_untouched(n, axes, entry) else _measure(n, axes, vector(entry))


def _crops(n: Call) -> bool:
    return n.string("coordinate_transformation_mode") == "tf_crop_and_resize"


def _setting(n: Call) -> tuple[bool, Tensor]:
    """Whether sizes are given rather than scales, and those. The other input is absent or empty."""
    scales, sizes = n.optional(2), n.optional(3)
    if sizes is not None and sizes.shape != (0,):
        return True, sizes
    if scales is None:
        raise Unsupported("it has neither scales nor sizes")
    return False, scales


def _is_untouched(n: Call, axes: Tensor, entry: int) -> bool:
    by_sizes, setting = _setting(n)
    if _crops(n) or n.string("keep_aspect_ratio_policy") != "stretch":
        return False
    if not by_sizes:
        return setting.numbers is not None and setting.numbers[entry] == 1
    return op.Gather(op.Equal(setting, op.Gather(shape_of(n.inputs[0]), axes)), [entry]).numbers == [True]


def _measure(n: Call, axes: Tensor, entry: Tensor) -> tuple[Tensor, Tensor]:
    """For each result along one axis, the elements that it reads and their weights.

    Each result reads one tooth at most of a comb whose period is the filter's width. So resizing the comb gives
    that tooth's weight, and resizing a comb whose teeth are numbered tells which tooth it is.
    """
    size, length = (op.Gather(shape_of(t), op.Gather(axes, entry)) for t in (n.inputs[0], n.output))
    period = vector(_TAPS[n.string("mode")])
    if n.int("antialias"):  # The filter widens as the image shrinks.
        period = op.Max(op.Min(period * (size // op.Max(length, 1) + 1) + 2, size), 1)
    phases, positions = op.Unsqueeze(arange(period), [1]), arange(size)
    combs = op.Equal(positions % period, phases).cast(FLOAT)
    probe = op.Concat(combs, combs * (positions // period).cast(FLOAT), axis=0)
    resized = reshape(_resize_rows(n, probe, axes, entry), 2 * period, length)
    weights, numbered = resized[:period], resized[period:]
    teeth = op.Round(numbered / op.Where(op.Equal(weights, 0), 1, weights)).cast(INT64)
    taps = op.Max(op.Min(teeth * period + phases, size - 1), 0)
    return transpose(taps, [1, 0]), transpose(weights, [1, 0])


def _resize_rows(n: Call, rows: Tensor, axes: Tensor, entry: Tensor) -> Tensor:
    """Resize each row as the node resizes one axis. A second axis stands in for all that the others decide."""
    (by_sizes, setting), policy, roi = _setting(n), n.string("keep_aspect_ratio_policy"), n.optional(1)
    before, after = (op.Gather(shape_of(t), axes) for t in (n.inputs[0], n.output))
    if by_sizes and policy != "stretch":
        choose = op.ArgMin if policy == "not_larger" else op.ArgMax
        decisive = choose(setting.cast(FLOAT) / before.cast(FLOAT))
        height, other = op.Gather(before, decisive), op.Gather(setting, decisive)
    else:  # onnxruntime only copies if no size changes, whatever the scales.
        height, other = vector(1), 1 + op.ReduceMax((~op.Equal(before, after)).cast(INT64))
    both = op.Concat(other.cast(setting.dtype), op.Gather(setting, entry), axis=0)
    region = None
    if _crops(n) and roi is not None:
        start, end = (op.Gather(roi, at).cast(FLOAT) for at in (entry, entry + shape_of(axes)))
        region = op.Concat(constant([0.0]), start, constant([1.0]), end, axis=0)
    image = op.Unsqueeze(rows, [1, 2]) * full(vector(height, dim(rows, 1)), 1, FLOAT)
    attributes = {**n.node.attributes, "axes": [2, 3], "extrapolation_value": 0.0}
    if policy == "stretch" and region is None:  # Every runtime can resize without `axes`.
        both = op.Concat(shape_of(image, 0, 2) if by_sizes else constant([1, 1], both.dtype), both, axis=0)
        del attributes["axes"]
    resized = op.Resize(image, region, None if by_sizes else both, both if by_sizes else None, **attributes)
    return op.Gather(resized, 0, axis=2)
