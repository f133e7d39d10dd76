"""`verify` finds each kind of derivative wrong when it is."""

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.independence import layout
from tests.derivatives.test_examples import MIXING, network
from tests.support.models import parse, random
from tests.verification.faults import altered, failed, scaled

MODEL = parse(
    "g (float[n, 3] x) => (float[n, 3] y) { p = MatMul(x, w)  q = Mul(p, x)  y = Tanh(q) }", w=random(3, 3) / 2
)
# Each has the output to break, and the value whose verdict then fails.
KINDS = {
    "jvp": (ad.jvp, {}, "y_tangent", "y"),
    "hvp": (ad.hvp, {}, "x_hvp", "x"),
    "hvp of a loss": (ad.hvp, {"loss": "mse", "wrt": "w"}, "w_hvp", "w"),
    "jacobian": (ad.jacobian, {}, "y_jacobian_x", "x"),
    "batched jacobian": (ad.jacobian, {"batched": True}, "y_jacobian_x", "x"),
    "hessian": (ad.hessian, {}, "y_hessian_x", "x"),
    "batched hessian of a loss": (ad.hessian, {"batched": True, "loss": "mse"}, "loss_hessian_x", "x"),
    "per sample": (ad.grad, {"per_sample": True}, "w_grad", "w"),
    "per sample of a loss": (ad.grad, {"per_sample": True, "loss": "mse"}, "w_grad", "w"),
}
FAULTS = {
    "one percent off": lambda derived, name: scaled(derived, name, 1.01),
    "zero": lambda derived, name: scaled(derived, name, 0),
    "rows in the wrong order": lambda derived, name: altered(derived, name, "Slice", [-1], [-99], [0], [-1]),
    "a row short": lambda derived, name: altered(derived, name, "Slice", [1], [99], [0]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_faults_are_found(kind):
    transform, options, output, culprit = KINDS[kind]
    derived = transform(MODEL, **options)
    ad.verify(MODEL, derived).raise_for_failure()
    for name, fault in FAULTS.items():
        assert culprit in failed(ad.verify(MODEL, fault(derived, output))), name


def test_a_transposed_block_is_found():
    derived = altered(ad.jacobian(MODEL, batched=True), "y_jacobian_x", "Transpose", perm=[0, 2, 1])
    assert failed(ad.verify(MODEL, derived)) == ["x"]


def test_verify_does_not_take_the_examples_independence_on_trust(monkeypatch):
    monkeypatch.setitem(layout.RULES, "Softmax", layout.RULES["Identity"])
    model = network(MIXING["softmax"])
    for derived in (ad.jacobian(model, batched=True), ad.grad(model, per_sample=True)):
        assert ad.verify(model, derived, data={"x": random(3, 4, 4, dtype=np.float32)}).status == "fail"
