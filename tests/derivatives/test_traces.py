"""`laplacian` and `hessian --diagonal`."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import EXAMPLES, nodes, parse, random, run

W, V = random(6, 5), random(5, 1)
FIELD = parse(
    """g (float[n, 2, 3] x) => (float[n, 1] u) { f = Flatten(x)  a = MatMul(f, w)  h = Sin(a)  u = MatMul(h, v) }""",
    w=W,
    v=V,
)
X, SEED = random(4, 2, 3), random(4, 1)
DIAGONAL = SEED * (-np.sin(X.reshape(4, 6) @ W) * V.T) @ W.T**2


@pytest.mark.parametrize("batched", [False, True])
def test_both_follow_the_formula(batched):
    diagonal, trace = ad.hessian(FIELD, diagonal=True, batched=batched), ad.laplacian(FIELD, batched=batched)
    np.testing.assert_allclose(run(diagonal, x=X, u_grad=SEED)["u_hessian_x"], DIAGONAL.reshape(X.shape), atol=1e-5)
    wanted = DIAGONAL.sum(1 if batched else None)
    np.testing.assert_allclose(run(trace, x=X, u_grad=SEED)["u_laplacian_x"], wanted, atol=1e-5, strict=True)
    assert ad.verify(FIELD, diagonal).status == ad.verify(FIELD, trace).status == "pass"


@pytest.mark.parametrize("name", ["mlp", "loop", "cnn"])
def test_a_loss_has_them_too(name):
    source = EXAMPLES / f"{name}.onnx"
    sizes = {"height": 6, "width": 6} if name == "cnn" else {}
    ad.verify(source, ad.laplacian(source, loss="last=mse" if name == "loop" else "mse", dim=sizes)).raise_for_failure()


def test_a_linear_function_has_none():
    linear = parse("g (float[n, 6] x) => (float[n, 5] y) { y = MatMul(x, w) }", w=W)
    assert run(ad.laplacian(linear, loss="sum", batched=True), x=random(3, 6))["loss_laplacian_x"].tolist() == [0] * 3


def test_verify_finds_a_wrong_one():
    trace = ad.laplacian(FIELD, batched=True)
    [node for node in nodes(trace) if node.op_type == "ReduceSum"][-1].op_type = "ReduceMean"
    assert [check.name for check in ad.verify(FIELD, trace).checks if check.status == "fail"] == [
        "follows from the checked derivative"
    ]
