"""onnxruntime's Attention, QAttention, MultiHeadAttention and RotaryEmbedding, as its CPU kernels compute them."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, count, dim, flat, plus, rank_of, reshape, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import if_else
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, require_off, understand
from onnx_autodiff.prepare.expand.heads import as_heads, laid_out_like, merge_heads, rotate, scaled_scores, split_heads
from onnx_autodiff.prepare.expand.registry import expansion

_SHARED = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_OFF = ("do_rotary", "past_present_share_buffer")


@expansion(f"{MICROSOFT}.Attention")
def attention(n: Call) -> list[Tensor | None]:
    understand(
        n, *_SHARED, *_OFF, "qkv_hidden_sizes", "rotary_embedding_dim", needs=(0, 1), takes=range(6), outputs=(0, 1)
    )
    x, weights = n.inputs[:2]
    projected = plus(x @ weights, n.optional(2))
    return _attend(n, projected, mask=n.optional(3), past=n.optional(4), bias=n.optional(5))


@expansion(f"{MICROSOFT}.QAttention")
def quantized_attention(n: Call) -> list[Tensor | None]:
    return attend_to_levels(n, op.MatMulInteger(*n.inputs[:2], n.optional(6), n.optional(7)).cast(ir.DataType.FLOAT))


def attend_to_levels(n: Call, product: Tensor) -> list[Tensor | None]:
    """QAttention, from the product of its input and its weight, each less its zero point."""
    understand(n, *_SHARED, *_OFF, needs=range(5), takes=range(9), outputs=range(2))
    bias, input_scale, weight_scale = n.inputs[2:5]
    projected = product.cast(bias.dtype) * (input_scale * weight_scale) + bias
    return _attend(n, projected, mask=n.optional(5), past=n.optional(8), bias=None)


def _attend(
    n: Call, projected: Tensor, *, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor | None]:
    require_off(n, *_OFF)
    sizes = vector(n.ints("qkv_hidden_sizes", []) or vector(*[dim(projected, -1) // 3] * 3))
    query, key, value = (
        split_heads(part, n.int("num_heads")) for part in op.Split.outputs(3, projected, sizes, axis=2)
    )
    earlier = vector(0) if past is None else dim(past, 3)
    if past is not None:
        key, value = (op.Concat(op.Gather(past, index), new, axis=2) for index, new in enumerate((key, value)))
    scores = _masked_scores(n, query, key, earlier, mask=mask, bias=bias)
    has_present = len(n.node.outputs) > 1
    present = op.Concat(op.Unsqueeze(key, [0]), op.Unsqueeze(value, [0]), axis=0) if has_present else None
    return [merge_heads(op.Softmax(scores) @ value), present]


@expansion(f"{MICROSOFT}.MultiHeadAttention")
def multi_head_attention(n: Call) -> list[Tensor]:
    understand(n, *_SHARED, needs=[0], takes=range(8), outputs=range(4))
    if n.optional(1) is None or n.optional(2) is None:
        raise Unsupported("its key and value are packed into another input, which only onnxruntime's GPU kernels take")
    heads, given = n.int("num_heads"), n.inputs[:3]
    query, key, value = parts = [as_heads(x, count(x, 1, -2) * dim(x, -1) // heads) for x in given]
    if (bias := n.optional(3)) is not None:
        hidden = dim(given[0], 2)
        biases = bias[:hidden], bias[hidden : hidden * 2], bias[hidden * 2 :]
        # A key or value that comes as heads is a cache, which has its bias already.
        query, key, value = (
            part + reshape(shift, heads, 1, dim(part, 3)) * op.Equal(rank_of(x), 3).cast(x.dtype)
            for part, shift, x in zip(parts, biases, given)
        )
    earlier = vector(0)
    if (past_key := n.optional(6)) is not None:
        if not all(value.name for value in n.node.outputs[1:3]) or len(n.node.outputs) < 3:
            raise Unsupported("it has a past but no present outputs, and onnxruntime then reads beyond its keys")
        earlier = dim(past_key, 2)
        key, value = op.Concat(past_key, key, axis=2), op.Concat(n.optional(7), value, axis=2)
    scores = _masked_scores(n, query, key, earlier, mask=n.optional(4), bias=n.optional(5))
    return [merge_heads(op.Softmax(scores) @ value), key, value, scores]


@expansion(f"{MICROSOFT}.RotaryEmbedding")
def rotary_embedding(n: Call) -> Tensor:
    # The kernel reads `scale` and does not use it.
    understand(
        n,
        "interleaved",
        "num_heads",
        "rotary_embedding_dim",
        "is_packed_batching",
        "scale",
        needs=range(4),
        may_be_zero=["num_heads"],
    )
    x, positions, cosines, sines = n.inputs
    if heads := n.int("num_heads", 0):
        head_size = op.Where(op.Equal(rank_of(x), 4), dim(x, -1), dim(x, -1) // heads)
    else:
        head_size = op.Where(op.Equal(rank_of(x), 4), dim(x, -1), dim(cosines, 1) * 2)
    if rotated := n.int("rotary_embedding_dim", 0):
        # The kernel takes the tables to be this wide, even if they are wider.
        rows, pairs = dim(cosines, 0), rotated // 2
        cosines, sines = (reshape(flat(table)[: rows * pairs], rows, pairs) for table in (cosines, sines))
    # A single number is the position of the first token.
    steps = arange(dim(x, -2)) * op.Equal(count(positions), 1).cast(ir.DataType.INT64)
    positions = reshape(positions, count(positions, 0, -1), count(positions, -1)) + steps
    return laid_out_like(rotate(as_heads(x, head_size), positions, cosines, sines, bool(n.int("interleaved", 0))), x)


def _masked_scores(
    n: Call, query: Tensor, key: Tensor, earlier: Tensor, *, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Masks are added, so a row that is wholly masked still has a softmax. `earlier` counts the cached positions."""
    scores, lowest, keys = scaled_scores(n, query, key), float(query.dtype.min), arange(dim(key, 2))
    zero, offsets = constant(0, query.dtype), None
    if mask is not None:
        offsets = op.Where(_unmasked(mask, dim(query, 0), keys), zero, max(n.float("mask_filter_value", -1e4), lowest))
    if n.int("unidirectional", 0):
        # The kernel masks nothing for the last query, even where more keys follow.
        steps = op.Unsqueeze(arange(dim(query, 2)), [1])
        visible = (keys <= steps + earlier) | op.Equal(steps, dim(query, 2) - 1)
        offsets = op.Where(visible, zero if offsets is None else offsets, lowest)
    return plus(plus(scores, bias), offsets)


def _unmasked(mask: Tensor, batch: Tensor, keys: Tensor) -> Tensor:
    """As (batch, 1, query or 1, key). A vector holds the end of each sequence, and may go on to their starts."""

    def from_bounds() -> list[Tensor]:
        bounds = reshape(mask, count(mask)).cast(ir.DataType.INT64)
        has_starts = op.Equal(count(mask), batch * 2).cast(ir.DataType.INT64)
        ends, starts = bounds[:batch], bounds[count(mask) - batch :] * has_starts
        return [(keys >= reshape(starts, batch, 1, 1, 1)) & (keys < reshape(ends, batch, 1, 1, 1))]

    def from_flags() -> list[Tensor]:
        return [reshape(mask, dim(mask, 0), 1, count(mask, 1, -1), shape_of(mask, -1)) > 0]

    if mask.rank == 4:
        raise Unsupported("its mask has four axes, which only onnxruntime's GPU kernels take")
    return if_else(op.Equal(rank_of(mask), 1), from_bounds, from_flags)[0]
