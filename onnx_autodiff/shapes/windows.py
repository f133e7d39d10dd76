"""Facts of the operators that work on images: convolutions, pools and Resize. Sizes follow onnxruntime's kernels."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.shapes import dims
from onnx_autodiff.shapes.dims import Dim, fresh
from onnx_autodiff.shapes.facts import Facts, Shape, unknown_shape
from onnx_autodiff.shapes.infer import Site, shape_rule
from onnx_autodiff.shapes.layout import as_shape


@shape_rule("Conv", "ConvTranspose")
def convolution(n: Site) -> Facts:
    x, w = n.inputs[:2]
    rank = x.rank or w.rank or (len(n.ints("kernel_shape")) + 2 if n.has("kernel_shape") else None)
    image, weight = x.shape or unknown_shape(rank), w.shape or unknown_shape(rank)
    if image is None or weight is None:
        return x.shaped(None)
    kernel = tuple(n.ints("kernel_shape")) if n.has("kernel_shape") else weight[2:]
    if n.node.op_type == "Conv":
        return x.shaped([image[0], weight[0], *_window_counts(n, image[2:], kernel)])
    return x.shaped([image[0], weight[1] * n.int("group"), *_spread_sizes(n, image[2:], kernel)])


@shape_rule("MaxPool", "AveragePool", "LpPool")
def pool(n: Site) -> list[Facts]:
    x, kernel = n.inputs[0], tuple(n.ints("kernel_shape"))
    image = x.shape or tuple(fresh() for _ in range(len(kernel) + 2))
    shape = [*image[:2], *_window_counts(n, image[2:], kernel)]
    return [x.shaped(shape), x.shaped(shape, ir.DataType.INT64)]


@shape_rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(n: Site) -> Facts:
    x = n.inputs[0]
    return x.shaped(None if x.shape is None else [*x.shape[:2], *[1] * len(x.shape[2:])])


@shape_rule("Resize")
def resize(n: Site) -> Facts:
    x, scales, sizes = n.inputs[0], n.optional(2), n.optional(3)
    if x.shape is None:
        return x.shaped(None)
    result, axes = list(x.shape), n.ints("axes", list(range(len(x.shape))))
    wanted: list[Dim] = [fresh() for _ in axes]
    if sizes is not None and sizes.items != []:
        if n.string("keep_aspect_ratio_policy") == "stretch":
            wanted = list(as_shape(sizes) or wanted)
    elif scales is not None and scales.numbers and n.string("coordinate_transformation_mode") != "tf_crop_and_resize":
        # Only a whole factor is safe from the kernel's rounding.
        wanted = [
            x.shape[axis] * int(scale) if float(scale).is_integer() else dims.derived(("scale", scale), x.shape[axis])
            for axis, scale in zip(axes, scales.numbers)
        ]
    for axis, size in zip(axes, wanted):
        result[axis] = size
    return x.shaped(result)


def _geometry(n: Site, kernel: Shape) -> list[tuple[Dim, int, int, int]]:
    """For each axis: the extent of a window, the stride, and the padding before and after."""
    rank = len(kernel)
    pads = n.ints("pads", [0] * 2 * rank) if n.string("auto_pad") in ("NOTSET", "") else [0] * 2 * rank
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, n.ints("dilations", [1] * rank))]
    return list(zip(extents, n.ints("strides", [1] * rank), pads[:rank], pads[rank:], strict=True))


def _window_counts(n: Site, image: Shape, kernel: Shape) -> list[Dim]:
    counts: list[Dim] = []
    is_same, is_pool = n.string("auto_pad").startswith("SAME"), n.node.op_type != "Conv"
    for size, taps, (extent, stride, before, after) in zip(image, kernel, _geometry(n, kernel), strict=True):
        room = size + before + after - extent
        if is_same and is_pool and (extent != taps or n.int("ceil_mode")):  # Runtimes disagree on these.
            counts.append(_same_pool_count(n, size, taps, extent, stride))
        elif is_same:
            counts.append(dims.floor_quotient(size + stride - 1, stride))
        elif is_pool and n.int("ceil_mode"):
            counts.append(_ceil_count(size, room, stride, before))
        elif is_pool and stride > 1 and not dims.is_size(room):
            # For a window larger than the image, onnxruntime rounds towards zero instead of down.
            counts.append(dims.derived(("pool", stride), room) if isinstance(room, dims.Symbolic) else fresh())
        else:
            counts.append(dims.floor_quotient(room + stride, stride))
    return counts


def _same_pool_count(n: Site, size: Dim, taps: Dim, extent: Dim, stride: int) -> Dim:
    """onnxruntime pads as if the window were not dilated."""
    if isinstance(size, int) and isinstance(taps, int) and isinstance(extent, int):
        padding = (-(-size // stride) - 1) * stride + taps - size
        room, before = size + padding - extent, int((padding + (n.string("auto_pad") == "SAME_LOWER")) / 2)
        if room >= 0:
            return _ceil_count(size, room, stride, before) if n.int("ceil_mode") else room // stride + 1
    return dims.derived(("same pool", n.string("auto_pad"), stride, n.int("ceil_mode")), size, taps, extent)


def _ceil_count(size: Dim, room: Dim, stride: int, before: int) -> Dim:
    if not (isinstance(size, int) and isinstance(room, int)):
        return dims.derived(("ceil pool", stride, before), size, room)
    count = -(-room // stride) + 1
    return count - 1 if (count - 1) * stride >= size + before else count  # No window starts in the padding.


def _spread_sizes(n: Site, image: Shape, kernel: Shape) -> list[Dim]:
    if n.has("output_shape"):
        return list(n.ints("output_shape")[-len(kernel) :])
    extras, is_same = n.ints("output_padding", [0] * len(kernel)), n.string("auto_pad").startswith("SAME")
    sizes: list[Dim] = []
    for size, extra, (extent, stride, before, after) in zip(image, extras, _geometry(n, kernel), strict=True):
        if is_same:
            sizes.append(size * stride if dims.is_size(extent + extra - stride) else fresh())
        else:
            sizes.append((size - 1) * stride + extent + extra - before - after)
    return sizes
