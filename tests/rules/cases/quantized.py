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


def bnb4(quant_type, columns):
    text = f"y = com.microsoft.MatMulBnb4<K = {columns}, N = 5, block_size = 16, quant_type = {quant_type}>(a, b, most)"
    return Case(text, a=(2, 3, columns), b=packed(-(-5 * columns // 2)), most=floats(-(-5 * columns // 16)) * 30)


CASES = [
    bnb4(0, 32),
    bnb4(1, 32),
    bnb4(1, 21),
    n_bits(4),
    Case(
        "rows = com.microsoft.GatherBlockQuantized<block_size = 16>(table, ids, scales) y = Mul(x, rows)",
        x=(2, 1, 32),
        table=packed(5, 16),
        ids=[[4, 0, 4], [1, 2, 3]],
        scales=floats(5, 2),
    ),
    n_bits(2, ", zeros", zeros=packed(3, 1)),
    n_bits(4, ', zeros, "", bias', zeros=packed(3, 2), bias=floats(3), a=(40,)),
    n_bits(8, ", zeros", zeros=packed(3, 3)),
    n_bits(4, ", zeros", zeros=floats(3, 3) * 300),
    Case("w = DequantizeLinear(q, s, z) y = Mul(x, w)", x=(4, 3), q=packed(4, 3), s=floats(3), z=packed(3)),
    Case("w = DequantizeLinear(q, s) t = Transpose(w) y = MatMul(x, t)", x=(2, 3), q=packed(4, 3), s=floats(3)),
    Case("w = DequantizeLinear<axis = 0>(q, s) y = Conv(x, w)", x=(1, 2, 5), q=packed(3, 2, 2), s=floats(3)),
    Case("y = DequantizeLinear<axis = 0>(q, s, z)", s=positive(4), q=packed(4, 3) // 16, z=packed(4) // 16),
    Case("y = DequantizeLinear<block_size = 2>(q, s)", s=positive(4, 2), q=packed(4, 3) // 16),
    Case("q, s, z = DynamicQuantizeLinear(x) y = Neg(s)", x=(3, 4)),
]
