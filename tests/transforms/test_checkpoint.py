"""`--checkpoint` changes what is kept, and nothing else."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx_autodiff as ad
from tests.support.models import EXAMPLES, op_types, parse, random, run
from tests.training.loop import Steps

LAYERS = 16


def deep(dropout=False, batch="N"):
    keep = "Dropout(t#, ratio, on)" if dropout else "Identity(t#)"
    layer = f"m# = MatMul(h#, w#)  t# = Sin(m#)  d# = {keep}  u# = MatMul(d#, v#)  h@ = Add(h#, u#)"
    body = "\n".join(layer.replace("#", str(i)).replace("@", str(i + 1)) for i in range(LAYERS))
    weights = {f"w{i}": random(4, 32, seed=i) / 2 for i in range(LAYERS)}
    weights |= {f"v{i}": random(32, 4, seed=i) / 20 for i in range(LAYERS)}
    header = f"g (float[{batch}, 4] h0) => (float[{batch}, 4] h{LAYERS}) <float ratio = {{0.25}}, bool on = {{1}}>"
    return parse(f"{header} {{ {body} }}", **weights)


FEEDS = {"h0": random(6, 4), "target": random(6, 4, seed=1)}


@pytest.mark.parametrize("checkpoint", ["auto", ["h4", "h8", "h1?"]])
@pytest.mark.parametrize("batch", ["N", 6])
def test_the_same_gradients_from_less(checkpoint, batch, tmp_path):
    model, options = deep(batch=batch), {"loss": "mse", "input_shape": "h0:6,4"}
    derived = ad.grad(model, loss="mse", checkpoint=checkpoint)
    onnx.checker.check_model(derived, full_check=True)
    got = run(derived, FEEDS)
    for name, want in run(ad.grad(model, loss="mse"), FEEDS).items():
        np.testing.assert_array_equal(got[name], want, name)
    whole, part = (ad.inspect(model, **options, **more).saved_bytes for more in ({}, {"checkpoint": checkpoint}))
    assert whole == 4 * 6 * (LAYERS * (32 + 32 + 4)) and part < whole / 4

    settings = ort.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    ort.InferenceSession(derived.SerializeToString(), settings)
    assert op_types(tmp_path / "optimized.onnx").count("Sin") == op_types(derived).count("Sin") > 1.5 * LAYERS


def test_dropout_is_not_drawn_again():
    derived = ad.grad(deep(dropout=True), checkpoint="auto")
    assert op_types(derived).count("Dropout") == LAYERS
    ad.verify(deep(dropout=True), derived).raise_for_failure()


def test_a_step_with_dropout_is_the_same():
    plain, lean = (Steps(deep(dropout=True), loss="mse", optimizer="sgd", checkpoint=c) for c in (None, "auto"))
    want, got = plain(**FEEDS), lean(**FEEDS)
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], name)


@pytest.mark.parametrize("name", ["transformer", "cnn", "loop", "branch"])
def test_the_examples(name):
    ad.verify(EXAMPLES / f"{name}.onnx", checkpoint="auto").raise_for_failure()


def test_the_size_is_unknown_while_the_batch_is():
    assert ad.inspect(deep()).saved_bytes is None


PICKS = ["ReduceMax(d, last)", "Max(d, low)", "Clip(d, low, high)"]
SCALED = "s = MatMul(x, w)  d = Mul(s, third)"  # onnxruntime fuses the two, unless a gradient reads `s`.


def picking(text):
    numbers = {"third": np.float32(1 / 3), "low": np.float32(-9), "high": np.float32(9)}
    return parse(f"g (float[9, 600] x) => (float[9, ?] y) {{ {text} }}", w=random(600, 8) / 9, last=[-1], **numbers)


@pytest.mark.parametrize("pick", PICKS)
def test_a_kept_result_is_not_compared_with_a_recomputed_input(pick):
    model = picking(f"{SCALED}  t = {pick}  y = Sin(t)")
    ad.verify(model, wrt=["x", "third"], checkpoint="t").raise_for_failure()


@pytest.mark.parametrize("pick", PICKS)
def test_nor_is_the_result_of_a_branch(pick):
    branches = f"then_branch = a () => (t) {{ {SCALED}  t = {pick} }}, else_branch = b () => (u) {{ u = MatMul(x, w) }}"
    model = picking(f"m = ReduceMax<keepdims = 0>(x)  c = Greater(m, low)  y = If<{branches}>(c)")
    ad.verify(model, wrt=["x", "third"], stitch="recompute-minimal").raise_for_failure()


WINNERS = f"{SCALED}  t = ReduceMax(d, last)  e = Equal(d, t)  v = Where(e, d, low)"


def test_the_source_does_not_compare_them_either():
    model = picking(f"{WINNERS}  y = Mul(v, t)")
    ad.verify(model, wrt=["x", "third"], checkpoint=["t", "v"]).raise_for_failure()


def test_nor_does_a_branch():
    other = "else_branch = b () => (u, z) { u = MatMul(x, w)  z = ReduceMax(u, last) }"
    choice = f"p, q = If<then_branch = a () => (v, t) {{ {WINNERS} }}, {other}>(c)"
    model = picking(f"m = ReduceMax<keepdims = 0>(x)  c = Greater(m, low)  {choice}  y = Mul(p, q)")
    ad.verify(model, wrt=["x", "third"], stitch="recompute-minimal").raise_for_failure()
