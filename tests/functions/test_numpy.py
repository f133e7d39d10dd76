"""`Function`, as SciPy calls it."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import optimize

import onnx_autodiff as ad
from tests.support.models import parse, random

ROSENBROCK = parse(
    """g (float[batch, 4] x) => (float[batch, 1] y) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1},
        int64[1] four = {4}, float hundred = {100}, float unit = {1}> {
        a = Slice(x, zero, last, one)  b = Slice(x, one, four, one)  s = Mul(a, a)  d = Sub(b, s)  e = Sub(unit, a)
        first = ReduceSumSquare(d, one)  second = ReduceSumSquare(e, one)  more = Mul(first, hundred)
        y = Add(more, second) }"""
)
LINE = parse(
    "g (float[n, 2] t, float[n] seen) => (float[n] miss)"
    " { p = MatMul(t, slope)  q = Add(p, offset)  miss = Sub(q, seen) }",
    slope=np.float32([1, 2]),
    offset=np.float32([3]),
)


def test_each_derivative_is_scipys_own():
    f, x, p = ad.Function(ROSENBROCK, dtype="float64"), random(4, dtype=float), random(4, seed=1, dtype=float)
    assert isinstance(f(x), float) and f(x) == f.value_and_grad(x)[0] == pytest.approx(optimize.rosen(x), 1e-14)
    for got, wanted in (
        (f.grad(x), optimize.rosen_der(x)),
        (f.jacobian(x), optimize.rosen_der(x)[None]),
        (f.hessian(x), optimize.rosen_hess(x)),
        (f.hvp(x, p), optimize.rosen_hess_prod(x, p)),
        (f.hessian(x[None]), optimize.rosen_hess(x).reshape(1, 4, 1, 4)),
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-13, strict=True)


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_scipy_minimizes_it(dtype):
    f = ad.Function(ROSENBROCK, dtype=dtype)
    found = optimize.minimize(f.value_and_grad, np.zeros(4), jac=True, hessp=f.hvp, method="trust-ncg")
    np.testing.assert_allclose(found.x, 1, atol=1e-3)


def test_weights_are_fitted_to_other_inputs():
    f, t = ad.Function(LINE, wrt=["slope", "offset"], dtype="float64"), random(9, 2)
    assert f.x0.tolist() == [1, 2, 3]
    found = optimize.least_squares(f, f.x0, f.jacobian, args=(t,), kwargs={"seen": t @ [5, -1] + 0.5})
    np.testing.assert_allclose(found.x, [5, -1, 0.5], atol=1e-6)


def test_what_does_not_fit_is_refused():
    f = ad.Function(ROSENBROCK)
    for message, call in {
        "say what x is": lambda: ad.Function(LINE),
        "x has 3 numbers": lambda: f(np.ones(3)),
        "the result has 2 numbers": lambda: f.grad(np.ones((2, 4))),
        "takes nothing more": lambda: f(np.ones(4), 1),
    }.items():
        with pytest.raises(ad.UsageError, match=message):
            call()


def test_no_framework_is_imported():
    code = "import sys, onnx_autodiff as ad; ad.Function, ad.explain; assert not {'torch', 'jax'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
