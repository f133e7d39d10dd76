"""MaxPool and convolutions, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_autodiff.backends.native.kernel import IS_TUNED, Kernel
from onnx_autodiff.backends.native.strides import is_plain
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.scopes import behind, operator_name
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import REARRANGING
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.onnxruntime.images.factors import POOLING, Factor, Product, marked_product
from onnx_autodiff.targets.onnxruntime.images.geometry import Axis
from onnx_autodiff.targets.onnxruntime.images.tiles import MOST_TAPS

_MOST_ON_STACK = 20_000  # Elements of a padded plane. Some systems give a thread only half a megabyte.
_MOST_UNFOLDED = 1 << 16  # As in convolutions.c


def max_pool(n: Call) -> Kernel | None:
    if operator_name(n.node) != "MaxPool" or len(n.outputs) != 2 or n.int("storage_order"):
        return None
    (x,) = n.inputs
    if (windows := _windows(_axes(n, x, n.output, n.ints("kernel_shape")))) is None:
        return None
    source = f"""
        static void SELF_task(void *call, size_t example) {{ pool_example(call, example, {windows}); }}
        static Status SELF(Call *call) {{ return pool(call, SELF_task, {windows}); }}"""
    return Kernel("windows", [n.node], [x.value], n.node.outputs, source)


def tiles(n: Call) -> Kernel | None:
    """A pool's choice, or its gradient from that."""
    if (product := marked_product(n.node)) is None or product.group != POOLING or not _takes_images(product):
        return None
    is_tiling = all(a.size == a.count * a.kernel and a.stride == a.kernel for a in product.axes)
    if not is_tiling or product.lacking is Factor.RESULT or (windows := _windows(product.axes)) is None:
        return None
    settings = f"{windows}, {product.lacking.name}"
    source = f"""
        static void SELF_task(void *call, size_t example) {{ tile_example(call, example, {settings}, {MOST_TAPS}); }}
        static Status SELF(Call *call) {{ return tiles(call, SELF_task, {settings}); }}"""
    return Kernel("windows", [n.node], product.operands, n.node.outputs, source)


def depthwise(n: Call) -> Kernel | None:
    if (product := marked_product(n.node)) is None or not product.is_depthwise or not _takes_images(product):
        return None
    if (windows := _windows(product.axes)) is None:
        return None
    settings = f"{windows}, {product.lacking.name}"
    source = f"""
        static void SELF_task(void *call, size_t channel) {{ depthwise_channel(call, channel, {settings}); }}
        static Status SELF(Call *call) {{ return depthwise(call, SELF_task, {settings}); }}"""
    return Kernel("windows", [n.node], product.operands, n.node.outputs, source)


def dense(n: Call) -> Kernel | None:
    product = marked_product(n.node) or _as_product(n)
    if product is None or not (product.group == 1 and IS_TUNED) or (windows := _windows(product.axes)) is None:
        return None
    pixels, taps = math.prod(a.count for a in product.axes), math.prod(a.kernel for a in product.axes)
    if pixels == 1 or pixels * taps > _MOST_UNFOLDED or not _takes_images(product):
        return None
    is_unfolding, bias = product.lacking is not Factor.INPUT, [x.value for x in n.inputs[2:]]
    source = f"""
        static void SELF_unfold(float *planes, float *taps, Size count) {{
            unfold({windows}, planes, taps, count, {is_unfolding:d});
        }}
        static Status SELF(Call *call) {{ return convolve(call, SELF_unfold, {windows}, {product.lacking.name}); }}"""
    return Kernel("convolutions", [n.node], [*product.operands, *bias], n.node.outputs, source)


def _as_product(n: Call) -> Product | None:
    """onnxruntime's own Conv is fast if its weight is a constant."""
    if operator_name(n.node) not in ("Conv", "ConvTranspose") or n.int("group") != 1 or n.has("output_shape"):
        return None
    (x, w, *bias), kernel = n.inputs, n.inputs[1].facts.static_shape
    is_frozen = stored_tensor(behind(w.value, REARRANGING)) is not None
    if is_frozen or not kernel or 0 in kernel or any(b.rank != 1 for b in bias):
        return None
    if n.node.op_type == "Conv":
        factors, axes = {Factor.INPUT: x.value, Factor.FILTERS: w.value}, _axes(n, x, n.output, kernel[2:])
        return Product(Factor.RESULT, factors, axes, group=1)
    factors, axes = {Factor.RESULT: x.value, Factor.FILTERS: w.value}, _axes(n, n.output, x, kernel[2:])
    return None if bias else Product(Factor.INPUT, factors, axes, group=1)


def _takes_images(product: Product) -> bool:
    """A later transform may have given marked nodes another type, or one more axis."""
    return all(is_plain(x) and facts_of(x).rank == 4 for x in product.operands)


def _axes(n: Call, large: Tensor, small: Tensor, kernel: Sequence[int]) -> list[Axis]:
    """The windows lie in `large`, and `small` has an element for each. There are no axes unless all is known."""
    image, result = (t.facts.shaped(t.shape and t.shape[2:]).static_shape for t in (large, small))
    if not (is_plain(large.value) and large.rank == 4 and image and result) or n.string("auto_pad") != "NOTSET":
        return []
    settings = (n.ints(name, [fill] * 2) for name, fill in (("strides", 1), ("dilations", 1), ("pads", 0)))
    return list(map(Axis, image, result, kernel, *settings))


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
    if len(axes) != 2 or not fits or max(padded, taps * (axes[1].count + 8)) > _MOST_ON_STACK:
        return None
    members = (f"{{{a.size:d}, {a.count:d}, {a.kernel:d}, {a.stride:d}, {a.before:d}}}" for a in axes)
    return f"(Windows){{{', '.join(members)}}}"
