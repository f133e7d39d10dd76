import numpy as np

from tests.rules.case import Case, Uniform

HEADS = {"q": (2, 4, 3, 2), "k": (2, 2, 5, 2), "v": (2, 2, 5, 3)}
PACKED = {"q": (2, 3, 8), "k": (2, 5, 4), "v": (2, 5, 6)}
COUNTS = "q_num_heads = 4, kv_num_heads = 2"
KEEP = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
TABLES = {"cos": (6, 2), "sin": (6, 2), "ids": [[0, 5, 5], [2, 1, 3]]}


def linear_attention(rule, inputs, **values):
    return Case(
        f'y, state = LinearAttention<{COUNTS}, update_rule = "{rule}">(q, k, v{inputs})',
        opset=27,
        **{"q": (2, 3, 8), "k": (2, 3, 4), "v": (2, 3, 6), **values},
    )


CASES = [
    Case("y = Attention(q, k, v)", opset=23, **HEADS),
    Case(f"y = Attention<{COUNTS}, scale = 0.3, is_causal = 1>(q, k, v)", opset=23, **PACKED),
    Case("y = Attention(q, k, v, keep)", opset=23, keep=KEEP, **HEADS),
    Case('y = Attention<is_causal = 1>(q, k, v, "", "", "", lengths)', opset=24, lengths=[2, 4], **HEADS),
    Case("y = Attention<left_window_size = 1, right_window_size = 1>(q, k, v, mask)", opset=25, mask=(3, 5), **HEADS),
    *(
        Case(
            f"y, keys, values, scores = Attention<is_causal = 1, softcap = 1.5, qk_matmul_output_mode = {mode}>"
            "(q, k, v, mask, past_k, past_v)",
            opset=24,
            **{**HEADS, "mask": (2, 1, 3, 6), "past_k": (2, 2, 1, 2), "past_v": (2, 2, 1, 3)},
        )
        for mode in (1, 3)
    ),
    Case("y = RotaryEmbedding(x, cos, sin, ids)", opset=23, x=(2, 2, 3, 4), **TABLES),
    Case(
        "y = RotaryEmbedding<num_heads = 2, interleaved = 1, rotary_embedding_dim = 4>(x, cos, sin, ids)",
        opset=23,
        x=(2, 3, 12),
        **TABLES,
    ),
    Case("y = RotaryEmbedding(x, cos, sin)", opset=23, x=(2, 2, 3, 4), cos=(2, 3, 2), sin=(2, 3, 2)),
    linear_attention("linear", ""),
    linear_attention("gated", ', "", decay', decay=Uniform(-1, 0, (2, 3, 4))),
    linear_attention(
        "gated_delta", ", past, decay, beta", past=(2, 2, 2, 3), decay=(2, 3, 2), beta=Uniform(0, 1, (2, 3, 1))
    ),
    Case("y, state = CausalConvWithState(x, w)", opset=27, x=(2, 3, 2), w=(3, 1, 4)),
    Case(
        'y, state = CausalConvWithState<activation = "silu">(x, w, bias, past)',
        opset=27,
        x=(2, 3, 5),
        w=(3, 1, 3),
        bias=(3,),
        past=(2, 3, 2),
    ),
]
