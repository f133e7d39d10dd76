"""A recurrent layer runs as Scans, which must still allow a sequence of no steps."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import op_types, parse, random, run

SCAN = """g (float[STEPS, 3] xs, float[3] start) => (float[3] last, float[STEPS, 3] ys) {
    last, ys = Scan(start, xs) <num_scan_inputs = 1,
        body = b (float[3] h, float[3] x) => (float[3] next, float[3] y) { next = Mul(h, x)  y = Neg(next) }> }"""


@pytest.mark.parametrize(("declared", "steps"), [("4", 4), ("T", 4), ("T", 1), ("T", 0)])
def test_running_products(declared, steps):
    derived, xs, start = ad.grad(parse(SCAN.replace("STEPS", declared))), random(steps, 3), random(3)
    assert op_types(derived).count("Scan") == 2 and "Loop" not in op_types(derived)
    results = run(derived, xs=xs, start=start, last_grad=np.ones(3, np.float32), ys_grad=np.ones_like(xs))
    products = np.cumprod(xs, 0)
    np.testing.assert_allclose(results["ys"], -start * products, rtol=1e-5, strict=True)
    np.testing.assert_allclose(results["start_grad"], xs.prod(0) - products.sum(0), atol=1e-5)
    later = np.cumsum(products[::-1], 0)[::-1]
    np.testing.assert_allclose(results["xs_grad"], start * (xs.prod(0) - later) / xs, atol=1e-5)
