import numpy as np

from tests.rules.case import Case, positive


def packed(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def floats(*shape):
    return np.random.default_rng(shape).uniform(0.01, 0.03, shape).astype(np.float32)


def n_bits(bits, inputs="", a=(2, 3, 40), **more):
    """With 40 columns, the last of the three blocks is partly filled."""
    text = f"y = com.microsoft.MatMulNBits<K = {a[-1]}, N = 3, bits = {bits}, block_size = 16>(a, b, scales{inputs})"
    return Case(text, a=a, b=packed(3, 3, 2 * bits), scales=floats(3, 3) / bits, **more)


CASES = [
    n_bits(4),
    n_bits(2, ", zeros", zeros=packed(3, 1)),
    n_bits(4, ', zeros, "", bias', zeros=packed(3, 2), bias=floats(3), a=(40,)),
    n_bits(8, ", zeros", zeros=packed(3, 3)),
    n_bits(4, ", zeros", zeros=floats(3, 3) * 300),
    Case("w = DequantizeLinear(q, s, z) y = Mul(x, w)", x=(4, 3), q=packed(4, 3), s=floats(3), z=packed(3)),
    Case("y = DequantizeLinear<axis = 0>(q, s, z)", s=positive(4), q=packed(4, 3) // 16, z=packed(4) // 16),
    Case("y = DequantizeLinear<block_size = 2>(q, s)", s=positive(4, 2), q=packed(4, 3) // 16),
    Case("q, s, z = DynamicQuantizeLinear(x) y = Neg(s)", x=(3, 4)),
]
