"""onnxruntime's mixtures of experts and its linear attention. `verify` checks each expansion against the kernel."""

import numpy as np

from tests.rules.case import Case, Uniform
from tests.rules.cases.fused import fused

SWIGLU = 'activation_type = "swiglu", swiglu_fusion = 1'
HEADS = "q_num_heads = 4, kv_num_heads = 2"


def mixture(attributes, width=3, tokens=(2, 3)):
    weights = {"w1": (4, width, 2), "b1": (4, width), "w2": (4, 2, 3), "b2": (4, 2)}
    return fused(f"y = MoE<{attributes}>(x, r, w1, b1, w2, b2)", x=(*tokens, 2), r=(int(np.prod(tokens)), 4), **weights)


def quantized(attributes, bits=4, blocks=()):
    rng = np.random.default_rng(bits)
    w1, w2 = (rng.integers(256, size=(3, rows, 32 * bits // 8)).astype(np.uint8) for rows in (64, 32))
    s1, s2 = (rng.uniform(0.1, 0.4, (3, rows, *blocks)).astype(np.float32) / 2**bits for rows in (64, 32))
    layout = f"weights_prepacked = 0, expert_weight_bits = {bits}{attributes}"
    text = f"y = com.microsoft.QMoE<{SWIGLU}, k = 2, normalize_routing_weights = 1, {layout}>(x, r, w1, s1, b1, w2, s2)"
    return Case(text, x=(4, 32), r=(4, 3), b1=(3, 64), w1=w1, s1=s1, w2=w2, s2=s2)


def linear(rule, inputs="", **values):
    operands = {"q": (2, 3, 8), "k": (2, 3, 4), "v": (2, 3, 6)} | values
    return fused(f'y, state = LinearAttention<{HEADS}, update_rule = "{rule}">(q, k, v{inputs})', **operands)


GATES = {"past": (2, 2, 2, 3), "decay": Uniform(-1, 0, (2, 3, 2)), "beta": Uniform(0, 1, (2, 3, 2))}

CASES = [
    mixture('activation_type = "silu", k = 2'),
    mixture('activation_type = "gelu", k = 1', tokens=(2,)),
    mixture(f"{SWIGLU}, k = 2, normalize_routing_weights = 1, activation_alpha = 1.7, activation_beta = 1.0", width=6),
    mixture(f"{SWIGLU}, k = 3, swiglu_limit = 1.5", width=6),
    quantized(""),
    quantized("", bits=2),
    quantized("", bits=8),
    quantized(", block_size = 16", blocks=(2,)),
    linear("linear"),
    linear("gated_delta", ", past, decay, beta", **GATES),
    linear("gated_delta", ", past, decay, beta", **GATES, k=(2, 3, 2)),
    fused(
        'y, state = CausalConvWithState<activation = "silu">(x, w, b, past)',
        x=(2, 3, 5),
        w=(3, 1, 3),
        b=(3,),
        past=(2, 3, 2),
    ),
]
