"""The gradients of slices and lookups are joined, not padded with zeros and added."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.differences import assert_matches_differences
from tests.support.models import op_types, parse, random, run

SCALARS = ", ".join(f"int64 i{k} = {{{k}}}, int64[1] v{k} = {{{k}}}" for k in range(7))
SUMS = {
    "halves": ("a = Slice(x, v0, v3, v1)  b = Slice(x, v3, v6, v1)  y = Mul(a, b)", 0),
    "with gaps and a dense term": (
        "a = Slice(x, v1, v2, v1)  b = Slice(x, v4, v5, v1)  c = Mul(a, b)  y = Mul(c, x)",
        0,
    ),
    "single rows": ("a = Gather<axis = -1>(x, i0)  m = Neg(i1)  b = Gather<axis = 1>(x, m)  y = Mul(a, b)", 0),
    "overlapping": ("a = Slice(x, v0, v4, v1)  b = Slice(x, v2, v6, v1)  y = Mul(a, b)", 2),
    "along a symbolic axis": ("a = Slice(x, v0, v1, v0)  b = Slice(x, v1, v2, v0)  y = Mul(a, b)", 2),
}


@pytest.mark.parametrize(("text", "pads"), SUMS.values(), ids=SUMS)
def test_slices(text, pads):
    free = "?" if "Gather" in text else "?, ?"
    model = parse(f"g (double[N, 6] x) => (double[{free}] y) <{SCALARS}> {{ {text} }}")
    assert op_types(assert_matches_differences(model, {"x": random(3, 6, dtype=np.float64)})).count("Pad") == pads


@pytest.mark.parametrize("tied", [False, True])
def test_a_large_table(tied):
    table, ids, seed = random(3000, 4), np.array([[7, -1, 7], [0, 2999, 7]]), random(2, 3, 4, seed=1)
    head = "t = Transpose(table)  l = MatMul(e, t)  y = MatMul(l, table)" if tied else "y = Identity(e)"
    derived = ad.grad(
        parse(f"g (int64[B, T] ids) => (float[B, T, 4] y) {{ e = Gather(table, ids)  {head} }}", table=table)
    )
    rows, g, expected = table[ids].reshape(-1, 4), seed.reshape(-1, 4), np.zeros((3000, 4))
    np.add.at(expected, ids.ravel(), g @ table.T @ table if tied else g)
    expected += table @ (rows.T @ g + g.T @ rows) if tied else 0
    np.testing.assert_allclose(run(derived, ids=ids, y_grad=seed)["table_grad"], expected, rtol=1e-4, atol=1e-4)
    assert ("ConstantOfShape" in op_types(derived)) != tied
