"""The standard operators for language models: Attention, RotaryEmbedding and their kin."""

from __future__ import annotations

import functools
import math
import operator

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    count,
    dim,
    full,
    plus,
    positions,
    rank_of,
    reshape,
    shape_of,
    transpose,
    vector,
    widened,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, require_off, understand
from onnx_autodiff.prepare.expand.heads import as_heads, laid_out_like, rotate, scaled_scores
from onnx_autodiff.prepare.expand.registry import expansion
from onnx_autodiff.primitives.stop import detached


@expansion("Attention")
def attention(n: Call) -> list[Tensor]:
    query = _heads(n, n.inputs[0], "q_num_heads")
    key, value = (_heads(n, x, "kv_num_heads") for x in n.inputs[1:3])
    if (past_key := n.optional(4)) is not None:
        key, value = op.Concat(past_key, key, axis=2), op.Concat(n.optional(5), value, axis=2)
    rows, slots = shape_of(query, 0, 3), dim(key, 2)
    # The query heads that share a key head are stacked along the positions, so that no key is repeated.
    stacked = vector(shape_of(key, 0, 2), dim(query, 1) // dim(key, 1) * dim(query, 2))
    raw = reshape(scaled_scores(n, reshape(query, stacked, dim(query, 3)), key), rows, slots)
    capped = op.Tanh(raw / cap) * cap if (cap := n.float("softcap")) > 0 else raw
    bias, is_open = _bias(n, dim(query, 2), slots, raw.dtype), constant(1, raw.dtype)
    biased = scores = plus(capped, bias)
    if bias is not None:  # A row that may attend to nothing gives zeros.
        attends = op.ReduceMax(detached(bias), [-1]) > _masked_level(n, raw.dtype)
        scores, is_open = capped + op.Where(attends, bias, 0), attends.cast(raw.dtype)
    weights = op.Softmax(scores.cast(ir.DataType(n.int("softmax_precision", raw.dtype)))).cast(raw.dtype)
    mixed = reshape(reshape(weights.cast(value.dtype), stacked, slots) @ value, rows, dim(value, 3)).cast(raw.dtype)
    hidden = dim(n.inputs[0], -1) // dim(query, 3) * dim(value, 3)
    layout = full(vector(shape_of(n.inputs[0], 0, -1), hidden), 0, raw.dtype)
    y = laid_out_like(mixed if bias is None else mixed * is_open, layout)
    if (stage := n.int("qk_matmul_output_mode")) not in range(4):
        raise Unsupported(f"it has the unknown qk_matmul_output_mode {stage}")
    return [y, key, value, (raw, capped, biased, weights * is_open)[stage]]


def _heads(n: Call, x: Tensor, attribute: str) -> Tensor:
    """`x` has either an axis for its heads, or three axes and an attribute that counts them."""
    return as_heads(x, dim(x, -1) // op.Where(rank_of(x) < 4, vector(n.int(attribute, 1) or 1), 1))


def _bias(n: Call, steps: Tensor, slots: Tensor, dtype: ir.DataType) -> Tensor | None:
    """What the mask, causality, the window and the padding add to the scores."""
    mask, past, lengths = n.optional(3), n.optional(4), n.optional(6)
    keys, queries, conditions = arange(slots), op.Unsqueeze(arange(steps), [1]), []
    if past is not None:
        queries = queries + dim(past, 2)
    elif lengths is not None:
        lengths = reshape(lengths, count(lengths), 1, 1, 1)
        queries = queries + (lengths - steps)
        conditions.append(keys < lengths)
    if (right := 0 if n.int("is_causal") else n.int("right_window_size", -1)) >= 0:
        conditions.append(keys <= queries + right)
    if (left := n.int("left_window_size", -1)) >= 0:
        conditions.append(keys >= queries - left)
    zero, masked = constant(0, dtype), _masked_level(n, dtype)
    if mask is not None:
        mask = op.Where(mask, zero, masked) if mask.dtype == ir.DataType.BOOL else mask.cast(dtype)
        if (missing := slots - dim(mask, -1)).numbers != [0]:
            mask = op.Pad(mask, vector(0, missing), masked, [-1])
    if not conditions:
        return mask
    return op.Where(functools.reduce(operator.and_, conditions), zero if mask is None else mask, masked)


def _masked_level(n: Call, dtype: ir.DataType) -> float:
    """onnxruntime's kernel takes the lowest float for -inf. Where it has no kernel, it follows the standard."""
    has_kernel = n.schema is not None and n.schema.since_version < 25 and dtype != ir.DataType.DOUBLE
    return float(dtype.min) if has_kernel else -math.inf


@expansion("RotaryEmbedding")
def rotary_embedding(n: Call) -> Tensor:
    x, cosines, sines = n.inputs[:3]
    heads, ids = _heads(n, x, "num_heads"), n.optional(3)
    pairs = vector(n.int("rotary_embedding_dim") or dim(heads, 3)) // 2
    if ids is None:
        ids = positions(vector(dim(cosines, 0), dim(cosines, 1)))
    tables = (op.Slice(reshape(t, count(t, 0, -1), dim(t, -1)), [0], pairs, [1]) for t in (cosines, sines))
    return laid_out_like(rotate(heads, ids, next(tables), next(tables), bool(n.int("interleaved"))), x)


@expansion("LinearAttention", f"{MICROSOFT}.LinearAttention")
def linear_attention(n: Call) -> list[Tensor]:
    settings = ("q_num_heads", "kv_num_heads", "scale", "update_rule", "chunk_size", "state_window")
    understand(n, *settings, needs=range(3), takes=(3, 4, 5), outputs=(0, 1))
    require_off(n, "state_window")
    query, past, rule = n.inputs[0], n.optional(3), n.string("update_rule", "gated_delta")
    decay, beta = (n.optional(index) if word in rule else None for index, word in ((4, "gated"), (5, "delta")))
    batch, steps, groups, heads = dim(query, 0), dim(query, 1), n.int("kv_num_heads"), n.int("q_num_heads")
    if heads % groups:
        raise Unsupported("its q_num_heads is no multiple of its kv_num_heads")
    key_size, value_size = dim(query, 2) // heads, dim(n.inputs[2], 2) // groups

    def by_step(x: Tensor, *sizes: Tensor | int) -> Tensor:
        return transpose(reshape(widened(x), batch, steps, *sizes), [1, 0, 2, 3, 4])

    queries = by_step(query, groups, heads // groups, key_size)
    keys, values = (
        by_step(n.inputs[1], dim(n.inputs[1], 2) // key_size, key_size, 1),
        by_step(n.inputs[2], groups, 1, value_size),
    )
    if n.node.domain:  # onnxruntime's lets several heads share one of the keys.
        keys = op.Gather(keys, arange(vector(groups)) * dim(keys, 2) // groups, axis=2)
    gates = None if decay is None else op.Exp(by_step(decay, groups, dim(decay, 2) // groups, 1))
    rates = None if beta is None else by_step(beta, dim(beta, 2), 1, 1)
    sizes = vector(batch, groups, key_size, value_size)

    def step(i: Tensor, carries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        state, key, value = carries[0], op.Gather(keys, i), op.Gather(values, i)
        if gates is not None:
            state = state * op.Gather(gates, i)
        if rates is not None:
            value = op.Gather(rates, i) * (value - transpose(key, [0, 1, 3, 2]) @ state)
        state = reshape(state + key * value, sizes)
        return [state], [op.Gather(queries, i) @ state]

    initial = full(sizes, 0, queries.dtype) if past is None else reshape(past.cast(queries.dtype), sizes)
    (state,), (read,) = loop(steps, [initial], step)
    y = reshape(transpose(reshape(read, steps, batch, heads * value_size), [1, 0, 2]), batch, steps, heads * value_size)
    y = y * (n.float("scale", 0.0) or 1 / op.Sqrt(key_size.cast(y.dtype)))
    return [y.cast(query.dtype), state.cast(query.dtype if past is None else past.dtype)]


@expansion("CausalConvWithState", f"{MICROSOFT}.CausalConvWithState")
def causal_conv_with_state(n: Call) -> list[Tensor]:
    understand(
        n, "activation", "ndim", "dilation", "channels_last", "state_window", needs=(0, 1), takes=(2, 3), outputs=(0, 1)
    )
    require_off(n, "channels_last", "state_window")
    for name in ("ndim", "dilation"):
        if n.int(name, 1) != 1:
            raise Unsupported(f"its {name} is {n.int(name)}, and only 1 is supported")
    (x, weight), bias, past = n.inputs[:2], n.optional(2), n.optional(3)
    width, length = dim(weight, 2), dim(x, 2)
    history = op.Pad(x, vector(width - 1, 0), None, [2]) if past is None else op.Concat(past, x, axis=2)
    windows = op.Gather(history, op.Unsqueeze(arange(width), [1]) + arange(length), axis=2)
    y = op.Squeeze(weight @ windows, [2])
    if bias is not None:
        y = y + op.Unsqueeze(bias, [1])
    y = y if n.string("activation", "none") == "none" else y * op.Sigmoid(y)
    return [y, op.Slice(history, length, length + width - 1, [2])]


@expansion("SwiGLU")
def swiglu(n: Call) -> Tensor:
    gate, value = n.inputs
    return gate * op.Sigmoid(gate * n.float("alpha")) * value
