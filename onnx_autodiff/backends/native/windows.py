"""MaxPool with its indices, and depthwise convolutions with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.backends.native.kernel import Kernel
from onnx_autodiff.emit.call import Call
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.targets.onnxruntime.images.factors import Factor, marked_product
from onnx_autodiff.targets.onnxruntime.images.geometry import Axis

_MOST_ON_STACK = 20_000  # Elements of a padded plane. Some systems give a thread only half a megabyte.


def max_pool(n: Call) -> Kernel | None:
    if operator_name(n.node) != "MaxPool" or len(n.outputs) != 2 or n.int("storage_order"):
        return None
    (x,), kernel = n.inputs, n.ints("kernel_shape")
    image, result = (t.facts.shaped(t.shape and t.shape[2:]).static_shape for t in (x, n.output))
    if x.dtype != ir.DataType.FLOAT or x.rank != 4 or not (image and result) or n.string("auto_pad") != "NOTSET":
        return None
    settings = (n.ints(name, [fill] * 2) for name, fill in (("strides", 1), ("dilations", 1), ("pads", 0)))
    if (windows := _windows(list(map(Axis, image, result, kernel, *settings)))) is None:
        return None
    source = f"""
        static void SELF_task(void *call, size_t example) {{ pool_example(call, example, {windows}); }}
        static Status SELF(Call *call) {{ return pool(call, SELF_task, {windows}); }}"""
    return Kernel("windows", [n.node], [x.value], n.node.outputs, source)


def depthwise(n: Call) -> Kernel | None:
    if (product := marked_product(n.node)) is None or (windows := _windows(product.axes)) is None:
        return None
    settings = f"{windows}, {product.lacking.name}"
    operands = [product.factors[factor] for factor in Factor if factor is not product.lacking]
    source = f"""
        static void SELF_task(void *call, size_t channel) {{ depthwise_channel(call, channel, {settings}); }}
        static Status SELF(Call *call) {{ return depthwise(call, SELF_task, {settings}); }}"""
    return Kernel("windows", [n.node], operands, n.node.outputs, source)


def _windows(axes: Sequence[Axis]) -> str | None:
    """None unless each window meets the image, and a plane fits on a thread's stack."""
    fits = all(
        min(a.size, a.count, a.stride) > 0 <= a.before < a.kernel
        and (a.count - 1) * a.stride < a.before + a.size
        and a.dilation == 1
        for a in axes
    )
    padded = math.prod(a.before + a.size + a.kernel + 8 * a.stride for a in axes)
    taps = math.prod(a.kernel for a in axes)
    if not fits or len(axes) != 2 or max(padded, taps * (axes[1].count + 8)) > _MOST_ON_STACK:
        return None
    members = (f"{{{a.size:d}, {a.count:d}, {a.kernel:d}, {a.stride:d}, {a.before:d}}}" for a in axes)
    return f"(Windows){{{', '.join(members)}}}"
