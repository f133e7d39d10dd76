"""`verify` passes right gradients, and names the one that was broken."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import parse, random
from tests.verification import networks
from tests.verification.faults import altered, assert_passes, failed, scaled, without_path

NETWORKS = [networks.bert, networks.resnet, networks.loop, networks.lstm]


def transposed(source):
    *outer, rows, columns = range(next(len(t.dims) for t in source.graph.initializer if t.name == "w"))
    return altered(ad.grad(source), "w_grad", "Transpose", perm=[*outer, columns, rows])


FAULTS = {
    "one percent": lambda source: scaled(ad.grad(source), "w_grad", 1.01),
    "zero": lambda source: scaled(ad.grad(source), "w_grad", 0),
    "nan": lambda source: scaled(ad.grad(source), "w_grad", np.nan),
    "transpose": transposed,
    "dropped summand": lambda source: without_path(source, "w_again"),
}


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("seed", range(5))
def test_right_gradients_pass(network, seed):
    assert_passes(ad.verify(network(), seed=seed))


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_gradient_fails_alone(network, fault):
    report = ad.verify(network(), FAULTS[fault](network()))
    assert failed(report) == ["w"]
    assert all(check.status == "pass" for check in report.gradients[1:])
    with pytest.raises(ad.VerificationError, match="w: the gradient") as raised:
        report.raise_for_failure()
    assert raised.value.exit_code == 1


def test_a_small_gradient_cannot_hide_behind_a_large_one():
    source = parse(
        "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)  b = Mul(bias, tiny)  y = Add(a, b) }",
        w=random(64, 64),
        bias=random(64),
        tiny=np.float32(1e-3),
    )
    assert failed(ad.verify(source, scaled(ad.grad(source), "bias_grad", 1.01))) == ["bias"]


def test_one_wrong_element_in_a_large_gradient_fails():
    source = parse("g (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=random(32, 32))
    factors = np.ones((32, 32), np.float32)
    factors[5, 7] = -1
    assert failed(ad.verify(source, altered(ad.grad(source), "w_grad", "Mul", factors))) == ["w"]


def test_a_gradient_that_should_be_zero_fails_if_it_is_not():
    source = networks.bert()
    assert failed(ad.verify(source, altered(ad.grad(source), "key_bias_grad", "Add", np.float32(1e-2)))) == ["key_bias"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [(("Flatten",), r"float32[1, 8]"), (("Cast",), "float64[8]")],
)
def test_a_gradient_of_the_wrong_form_fails(change, reason):
    source = networks.bert()
    attributes = {"to": 11} if change == ("Cast",) else {"axis": 0}
    derived = altered(ad.grad(source), "bias_grad", *change, **attributes)
    (output,) = (value for value in derived.graph.output if value.name == "bias_grad")
    output.ClearField("type")
    worst = ad.verify(source, derived).gradients[0]
    assert (worst.name, worst.status) == ("bias", "fail")
    assert reason in worst.reason


def test_a_changed_output_fails():
    source = networks.resnet()
    assert failed(ad.verify(source, scaled(ad.grad(source), "y", 1.01))) == ["outputs unchanged"]
