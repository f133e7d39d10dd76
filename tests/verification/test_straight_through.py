"""Quantized models, whose reference passes changes through each rounding."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import parse, random
from tests.verification.faults import assert_passes, failed, scaled

STORED = {
    "scale": np.float32(0.01),  # So that a good part of the input is out of range.
    "wide": np.float32(0.05),
    "zero": np.uint8(120),
    "levels": np.uint8(np.clip(120 + 30 * random(6, 6), 0, 255)),
}
QUANTIZE = "q = QuantizeLinear(x, scale, zero)"
FORMS = {
    "round": "r = Round(x)  a = Mul(r, x)",
    "pair": f"{QUANTIZE}  t = Transpose(q)  c = Concat<axis = 1>(t, levels)  a = DequantizeLinear(c, scale, zero)",
    "dynamic": """q, step, offset = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, levels, offset, zero)
        floats = Cast<to = 1>(sums)  both = Mul(step, scale)  a = Mul(floats, both)""",
    "qlinear": f"""{QUANTIZE}  p = QLinearMatMul(q, scale, zero, levels, scale, zero, wide, zero)
        s = com.microsoft.QLinearAdd(p, wide, zero, q, scale, zero, wide, zero)  a = DequantizeLinear(s, wide, zero)""",
}


@pytest.mark.parametrize("form", FORMS)
def test_straight_through(form):
    source = parse(f"g (float[n, 6] x) => (float[p, q] y) {{ {FORMS[form]}  y = Sin(a) }}", **STORED)
    derived = ad.grad(source, wrt=["x"], straight_through=True)
    assert_passes(ad.verify(source, derived))
    assert failed(ad.verify(source, scaled(derived, "x_grad", 1.01))) == ["x"]
