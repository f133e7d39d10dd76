"""onnxruntime's GroupQueryAttention, in which each sequence has its own length within a padded cache."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, count, dim, full, reshape, shape_of, transpose, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, understand
from onnx_autodiff.prepare.expand.fused_norms import root_mean_square_norm
from onnx_autodiff.prepare.expand.heads import merge_heads, rotate, scaled_scores, split_heads
from onnx_autodiff.prepare.expand.registry import expansion

_INT64 = ir.DataType.INT64
_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "smooth_softmax", "causal", "local_window_size"),
    *("do_rotary", "rotary_interleaved", "qk_output", "sliding_window_cache"),
    *("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
    *("k_quant_type", "v_quant_type", "kv_cache_bit_width"),  # These matter only with inputs that are refused.
)


@expansion(f"{MICROSOFT}.GroupQueryAttention")
def group_query_attention(n: Call) -> list[Tensor]:
    understand(n, *_ATTRIBUTES, needs=[0], takes=[*range(12), 14, 15], outputs=range(3))
    last, total, past_key = n.optional(5), n.optional(6), n.optional(3)
    if last is None or total is None:
        raise Unsupported("it lacks the lengths of its sequences")
    query, key, value = _projections(n)
    query, key = _normalized(n, query, "q", 14), _normalized(n, key, "k", 15)
    batch, steps = dim(query, 0), dim(query, 2)
    lengths, total = reshape(last, batch, 1).cast(_INT64) + 1, reshape(total, 1).cast(_INT64)
    is_prompt = op.Equal(total, steps)
    earlier = op.Where(is_prompt, 0, lengths - steps)
    positions = earlier + arange(steps)
    if n.int("do_rotary", 0):
        query, key = (_rotated(n, x, positions, is_prompt) for x in (query, key))
    caches = [(past_key, key), (n.optional(4), value)]
    if n.int("sliding_window_cache", 0):
        if past_key is None or n.int("local_window_size", -1) < 1:
            raise Unsupported("it sets sliding_window_cache, but lacks a cache or a window")
        slots, capacity = arange(total), dim(past_key, 2)
        gone, going = (_evicted(n, tokens, capacity) for tokens in (earlier, lengths))
        key, value = (_appended(past, new, earlier - gone, op.Max(slots - gone, 0)) for past, new in caches)
        present = [_appended(past, new, earlier - gone, arange(capacity) + going - gone) for past, new in caches]
    else:
        slots = arange(total if past_key is None else op.Max(total, dim(past_key, 2)))
        present = key, value = [_appended(past, new, earlier, slots) for past, new in caches]

    # The query heads that share a key head are stacked along the positions, so that no key is repeated.
    groups, heads = n.int("kv_num_heads"), n.int("num_heads")
    stacked = reshape(query, batch, groups, steps * (heads // groups), dim(query, 3))
    scores = reshape(scaled_scores(n, stacked, key), batch, heads, steps, count(slots))
    weights = _weights(n, scores, slots, positions, lengths)
    mixed = reshape(weights, shape_of(stacked, 0, 3), count(slots)) @ value
    return [merge_heads(reshape(mixed, shape_of(query))), *present]


def _projections(n: Call) -> list[Tensor]:
    counts = [n.int("num_heads"), n.int("kv_num_heads"), n.int("kv_num_heads")]
    if n.optional(1) is None:
        return op.Split.outputs(3, split_heads(n.inputs[0], sum(counts)), counts, axis=1)
    return [split_heads(x, heads) for x, heads in zip(n.inputs, counts)]


def _normalized(n: Call, x: Tensor, letter: str, index: int) -> Tensor:
    if (gain := n.optional(index)) is None:
        return x
    epsilon = n.float(f"{letter}_norm_epsilon", n.float("qk_norm_epsilon", 1e-6))
    return root_mean_square_norm(x, gain, axis=-1, epsilon=epsilon)[0]


def _evicted(n: Call, tokens: Tensor, capacity: Tensor) -> Tensor:
    """How many of its first tokens a sliding cache has dropped. Whenever it is full, it drops all but a window."""
    stride = capacity - n.int("local_window_size") + 1
    return (op.Max(tokens - capacity, 0) + stride - 1) // stride * stride


def _rotated(n: Call, x: Tensor, positions: Tensor, is_prompt: Tensor) -> Tensor:
    cosines, sines, given = n.optional(7), n.optional(8), n.optional(9)
    if cosines is None or sines is None:
        raise Unsupported("it sets do_rotary, but lacks the tables for it")
    if given is not None:  # For a prompt the kernel reads only the first.
        positions = op.Where(is_prompt, positions + reshape(given, count(given))[:1], given)
    return rotate(x, positions, cosines, sines, bool(n.int("rotary_interleaved", 0)))


def _appended(past: Tensor | None, new: Tensor, earlier: Tensor, slots: Tensor) -> Tensor:
    """For each sequence: its `earlier` cached rows, then the new ones, then zeros."""
    batch, blank = dim(new, 0), full(vector(shape_of(new, 0, 2), 1, dim(new, 3)), 0, new.dtype)
    rows = op.Concat(*([] if past is None else [past]), new, blank, axis=2)
    first_new, size = vector(0) if past is None else dim(past, 2), dim(rows, 2)
    sources = op.Where(slots < earlier, slots, op.Min(slots - earlier + first_new, size - 1))
    table = reshape(transpose(rows, [0, 2, 1, 3]), batch * size, dim(new, 1), dim(new, 3))
    return transpose(op.Gather(table, sources + op.Unsqueeze(arange(batch) * size, [1])), [0, 2, 1, 3])


def _weights(n: Call, scores: Tensor, slots: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
    lengths = op.Unsqueeze(lengths, [1, 3])
    reach = op.Unsqueeze(positions + 1, [1, 3]) if n.int("causal", 1) else lengths
    ends = op.Min(reach, lengths)
    if (window := n.int("local_window_size", -1)) < 0:
        return _softmax(n, scores, slots < ends)
    # The window of a query in the padding may lie wholly past its sequence. The kernel then gives zeros.
    starts = reach - window
    weights = _softmax(n, scores, (slots < ends) & (slots >= op.Min(starts, ends - 1)))
    return weights * (starts < ends).cast(scores.dtype)


def _softmax(n: Call, scores: Tensor, visible: Tensor) -> Tensor:
    slots = dim(scores, 3)
    if (cap := n.float("softcap", 0.0)) > 0:
        scores = op.Tanh(scores / cap) * cap
    if (bias := n.optional(10)) is not None:
        scores = scores + op.Pad(bias, vector(0, slots - dim(bias, 3)), None, [3])
    # All heads share the mask, and a sum is many times faster than Where.
    scores, sinks = scores + op.Where(visible, constant(0, scores.dtype), float("-inf")), n.optional(11)
    if sinks is None and n.int("smooth_softmax", 0) != 1:
        return op.Softmax(scores)
    # One more score for each head takes a share of the softmax, and is then dropped.
    extra = full(vector(shape_of(scores, 0, 3), 1), 0, scores.dtype)
    extra = extra if sinks is None else extra + reshape(sinks, count(sinks), 1, 1)
    return op.Slice(op.Softmax(op.Concat(scores, extra, axis=3)), [0], slots, [3])
