"""onnxruntime's attention operators. `verify` checks each expansion against the kernel."""

import numpy as np

from tests.rules.case import Case, inside_unit

MASKS = [
    [3, 1],  # Ends
    [3, 2, 1, 0],  # Ends, then starts
    [[1, 0, 1], [0, 1, 1]],
    [[[1, 0, 1], [0, 1, 1], [1, 1, 1]], [[0, 0, 1], [1, 1, 0], [1, 0, 0]]],
]
PADDED = np.int32([[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
QKV = {"q": (2, 3, 4), "k": (2, 3, 4), "v": (2, 3, 4)}
TABLES = {"cos": (8, 2), "sin": (8, 2)}


def attention(inputs="", attributes="", outputs="y", width=12, **values):
    text = f"{outputs} = com.microsoft.Attention<num_heads = 2{attributes}>(x, w, b{inputs})"
    return Case(text, x=(2, 3, 5), w=inside_unit(5, width), b=(width,), **values)


def multi_head(inputs="", attributes="", outputs="y", **values):
    return Case(f"{outputs} = com.microsoft.MultiHeadAttention<num_heads = 2{attributes}>(q, k, v{inputs})", **values)


def rotary(attributes, x, at, **tables):
    return Case(f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, at, cos, sin)", x=x, at=at, **TABLES | tables)


def grouped(inputs="", attributes="", *, steps=3, cache=0, lengths=(3, 3), packed=False, batch=2, **values):
    """Four heads of 16 channels share two key heads."""
    projections = (
        {"q": (batch, steps, 128)} if packed else {"q": (batch, steps, 64), **dict.fromkeys("kv", (batch, steps, 32))}
    )
    past = dict.fromkeys(("past_k", "past_v"), (batch, 2, cache, 16)) if cache else {}
    names = ", ".join([*projections, *['""'] * 2 * packed, *(past or ['""'] * 2), "last", "total"])
    operator = f"com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{attributes}>"
    return Case(
        f"y, now_k, now_v = {operator}({names}{inputs})",
        **projections | past | values,
        last=np.int32(lengths) - 1,
        total=np.int32(max(lengths)),
    )


# Each case ends with a full cache, since the kernel leaves anything in the rows that it does not use.
SLIDING = ", local_window_size = 3, sliding_window_cache = 1"
WIDE_TABLES = {"cos": inside_unit(8, 8), "sin": inside_unit(8, 8)}

CASES = [
    attention(),
    attention("", ", qkv_hidden_sizes = [4, 4, 6], scale = 0.3, unidirectional = 1", width=14),
    *(attention(", mask", mask=np.int32(mask)) for mask in MASKS),
    attention(", mask", ", mask_filter_value = -2.0, unidirectional = 1", mask=np.int32([[0, 0, 1], [0, 0, 0]])),
    attention(', mask, "", shift', mask=np.int32(MASKS[2]), shift=(1, 2, 3, 3)),
    attention(", mask, past", ", unidirectional = 1", "y, present", mask=PADDED, past=(2, 2, 2, 2, 2)),
    multi_head(", b", q=(2, 3, 4), k=(2, 5, 4), v=(2, 5, 6), b=(14,)),
    multi_head(", b", q=(2, 3, 4), k=(2, 2, 5, 2), v=(2, 2, 5, 2), b=(12,)),
    multi_head("", ", unidirectional = 1", q=(2, 3, 4), k=(2, 5, 4), v=(2, 5, 4)),
    multi_head("", ", unidirectional = 1", q=(2, 5, 4), k=(2, 3, 4), v=(2, 3, 4)),
    multi_head("", ", unidirectional = 1", q=(2, 1, 4), k=(2, 5, 4), v=(2, 5, 4)),
    *(
        multi_head(', "", mask', **QKV, mask=np.int32(mask))
        for mask in (MASKS[0], [3, 2, 0, 3, 6, 0, 3, 6], *MASKS[2:])
    ),
    multi_head(', "", "", shift', ", scale = 0.3", "y, now_k, now_v", **QKV, shift=(2, 1, 3, 3)),
    multi_head(
        ', b, mask, "", past_k, past_v',
        ", unidirectional = 1",
        "y, now_k, now_v",
        **QKV | {"b": (12,), "mask": PADDED, "past_k": (2, 2, 2, 2), "past_v": (2, 2, 2, 2)},
    ),
    rotary("interleaved = 0", x=(2, 3, 8), at=[2]),
    rotary("interleaved = 1, scale = 2.0", x=(2, 2, 3, 4), at=[[0, 1, 7], [3, 3, 2]]),
    rotary("num_heads = 2, rotary_embedding_dim = 4", x=(2, 3, 12), at=[[0, 1, 7], [3, 3, 2]]),
    rotary("num_heads = 2, rotary_embedding_dim = 4, interleaved = 1", x=(2, 2, 3, 6), at=[1], cos=(8, 3), sin=(8, 3)),
    grouped(),
    grouped(lengths=(3, 2)),
    grouped("", ", causal = 0", lengths=(3, 2)),
    grouped("", ", local_window_size = 2, softcap = 1.5, scale = 0.2", packed=True),
    grouped("", ", local_window_size = 2", steps=4, lengths=(4, 2)),
    grouped("", ", smooth_softmax = 1", steps=1, cache=3, lengths=(4, 2)),
    grouped("", ", local_window_size = 3", steps=2, cache=7, lengths=(5,), batch=1),
    grouped("", SLIDING, steps=3, cache=3, lengths=(3, 3)),
    grouped("", SLIDING, steps=8, cache=4, lengths=(8, 8)),
    grouped("", SLIDING, steps=1, cache=3, lengths=(9, 4)),
    grouped("", SLIDING, steps=2, cache=4, lengths=(10,), batch=1),
    grouped(", cos, sin", ", do_rotary = 1", lengths=(3, 2), cache=4, **WIDE_TABLES),
    grouped(", cos, sin", ", do_rotary = 1, rotary_interleaved = 1", steps=1, cache=4, lengths=(2, 5), **WIDE_TABLES),
    grouped(", cos, sin, at", ", do_rotary = 1", at=[[2, 7, 1], [0, 1, 2]], **WIDE_TABLES),
    grouped(", cos, sin, at", ", do_rotary = 1", steps=1, cache=2, at=[[6], [1]], packed=True, **WIDE_TABLES),
    grouped(', "", "", "", shift, sinks', ", softcap = 2.0", steps=1, cache=5, shift=(1, 4, 1, 3), sinks=(4,)),
]
