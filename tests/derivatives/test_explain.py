"""`explain`, on models whose attributions have closed forms, and against `verify`."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import EXAMPLES, input_names, nodes, parse, random, run

METHODS = ["gradient", "gradcam", "integrated-gradients", "smoothgrad", "gradient-shap"]
W, X = random(5, 3), random(4, 5)
SQUARES = parse("g (float[n, 5] x) => (float[n, 3] y) { s = Mul(x, x)  z = MatMul(s, w)  y = Softmax(z) }", w=W)
SLOPES = W.T[(X**2 @ W).argmax(1)]


@pytest.mark.parametrize("opset", [11, 21])
def test_the_logit_of_the_predicted_class_is_explained(opset):
    SQUARES.opset_import[0].version = opset
    explainer = ad.explain(SQUARES, method="gradient")
    np.testing.assert_allclose(run(explainer, x=X)["x_attribution"], 2 * X * SLOPES, rtol=1e-5)
    chosen = run(explainer, x=X, class_index=np.array([0, 2, -1, 1]))["x_attribution"]
    np.testing.assert_allclose(chosen, 2 * X * np.stack([W.T[0], W.T[2], SLOPES[2], W.T[1]]), rtol=1e-5)


def test_integrated_gradients_are_complete():
    explainer, start = ad.explain(SQUARES, steps=2), random(4, 5, seed=1)
    for feeds, wanted in (({}, X**2 * SLOPES), ({"x_baseline": start}, (X**2 - start**2) * SLOPES)):
        got = run(explainer, x=X, **feeds)
        np.testing.assert_allclose(got["x_attribution"], wanted, atol=1e-5)
        assert got["attribution_gap"].shape == (4,) and got["attribution_gap"].max() < 1e-5


def test_shap_averages_over_a_pool_of_baselines():
    pool = random(3, 5, seed=1)
    got = run(ad.explain(SQUARES, method="gradient-shap", steps=3000), x=X, x_baseline=pool)
    wanted = (X**2 - np.mean(pool**2, 0)) * SLOPES
    assert np.linalg.norm(got["x_attribution"] - wanted) < 0.03 * np.linalg.norm(wanted)
    np.testing.assert_allclose(got["attribution_gap"], np.abs((got["x_attribution"] - wanted).sum(1)), atol=1e-3)


def test_smoothgrad_has_the_noise_that_was_asked_for():
    cubes = parse("g (float[n, 5] x) => (float[n, 1] y) { s = Mul(x, x)  c = Mul(s, x)  y = MatMul(c, w) }", w=W[:, :1])
    got = run(ad.explain(cubes, method="smoothgrad", noise=0.5, steps=4096), x=X)["x_attribution"]
    wanted = 3 * (X**2 + (0.5 * np.ptp(X, 1, keepdims=True)) ** 2) * W[:, 0]
    assert np.linalg.norm(got - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["cnn", "mlp", "loop", "branch"])
def test_each_method_verifies(name, method):
    source, options = EXAMPLES / f"{name}.onnx", {} if method in METHODS[:2] else {"steps": 4}
    options |= {"of": "last"} if name == "loop" else {}
    if method == "gradcam" and name != "cnn":
        with pytest.raises(ad.UsageError, match="needs a feature map"):
            ad.explain(source, method=method, **options)
    else:
        explainer = ad.explain(source, method=method, **options)
        assert input_names(explainer)[: len(input_names(source))] == input_names(source)
        ad.verify(source, explainer).raise_for_failure()


def test_verify_finds_a_wrong_attribution():
    explainer = ad.explain(SQUARES)
    next(node for node in nodes(explainer) if node.op_type == "ArgMax").op_type = "ArgMin"
    assert ad.verify(SQUARES, explainer).status == "fail"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "s"}, "--layer applies only to --method gradcam"),
        ({"plot": "a.png"}, "--plot needs --image"),
        ({"wrt": "w"}, "no batch of floats"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ad.UsageError, match=message):
        ad.explain(SQUARES, **options)
