"""Dropout and BatchNormalization in a step model."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import parse, random, run
from tests.training.loop import Steps

ONES = np.ones(4096, np.float32)
FUNCTION = '<domain: "local", opset_import: ["" : 21]> Drop (v, p, t) => (r) { r = Dropout(v, p, t) }'
TWO_MASKS = {
    "two nodes": "a = Dropout(m, ratio, on)  b = Dropout(m, ratio, on) }",
    "two calls": f"a = local.Drop(m, ratio, on)  b = local.Drop(m, ratio, on) }} {FUNCTION}",
    "two trips": """rows = Loop(two, on) <body = l (int64 i, bool c) => (bool d, float[4096] r) {
        d = Identity(c)  r = Dropout(m, ratio, on) }>  a = Gather(rows, zero)  b = Gather(rows, one) }""",
    "two steps of a Scan": """u = Unsqueeze(m, axes)  twice = Concat<axis = 0>(u, u)
        rows = Scan(twice) <num_scan_inputs = 1, body = s (float[4096] v) => (float[4096] r) {
        r = Dropout(v, ratio, on) }>  a = Gather(rows, zero)  b = Gather(rows, one) }""",
}


def dropping(nodes=TWO_MASKS["two nodes"], on=1, **options):
    model = parse(
        f"""g (float[4096] x) => (float[4096] a, float[4096] b)
        <bool on = {{{on}}}, float ratio = {{0.25}}, int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}},
         int64[1] axes = {{0}}> {{ m = Mul(x, w)  {nodes}""",
        w=ONES + np.linspace(0, 1e-3, 4096, dtype=np.float32),
    )
    return Steps(model, loss=["a=sum", "b=sum"], optimizer="sgd", **options)


@pytest.mark.parametrize("nodes", TWO_MASKS.values(), ids=TWO_MASKS)
@pytest.mark.parametrize("stitch", ["safe-add-fwd-outputs", "recompute-all-non-inputs"])
def test_each_use_has_its_own_mask_and_the_backward_pass_has_the_same(nodes, stitch):
    steps = dropping(nodes, stitch=stitch)
    before, results = steps.state["w"], steps(1, x=ONES)
    a, b = (results[name] != 0 for name in "ab")
    assert abs(a.mean() - 0.75) < 0.03 and abs(np.corrcoef(a, b)[0, 1]) < 0.06
    np.testing.assert_allclose(results["a"], before * a / 0.75, rtol=1e-6)
    np.testing.assert_allclose(before - steps.state["w"], (1.0 * a + b) / 0.75, atol=1e-6)


def test_masks_are_independent_across_places_steps_and_seeds():
    steps, masks = dropping(accumulate=2), []
    for seed in range(4):
        steps.state = steps.state | {
            "optimizer.seed": np.array(seed, np.int32),
            "optimizer.step": np.array(0, np.int32),
        }
        masks += [steps(0, x=ONES)["a"] != 0 for _ in range(10)]
    assert abs(np.mean(masks) - 0.75) < 0.005
    assert abs(np.corrcoef(masks) - np.eye(40)).max() < 0.07
    centred = np.array(masks) - 0.75
    assert max(abs((centred[:, lag:] * centred[:, :-lag]).mean()) for lag in range(1, 300)) / 0.1875 < 0.012


def test_the_state_decides_the_mask():
    first, second = dropping(), dropping()
    first(x=ONES)
    second.state = first.state
    np.testing.assert_array_equal(first(x=ONES)["a"], second(x=ONES)["a"])


@pytest.mark.parametrize(("on", "override", "drops"), [(0, None, False), (0, "on", True), (1, "off", False)])
def test_the_file_decides_unless_overridden(on, override, drops):
    assert (dropping(on=on, dropout=override)(x=ONES)["a"] == 0).any() == drops


def normalizing(attributes="", outputs="y", **options):
    model = parse(
        f"""g (float[N, 2] x) => (float[N, 2] y) {{
            m = Mul(x, w)  {outputs} = BatchNormalization{attributes}(m, scale, bias, mean, var) }}""",
        **dict.fromkeys(("w", "scale", "var"), np.ones(2, np.float32)),
        **dict.fromkeys(("bias", "mean"), np.zeros(2, np.float32)),
    )
    return Steps(model, loss="mse", optimizer="sgd", **options)


FORMS = [("", "y"), ("<training_mode = 1>", "y, new_mean, new_var")]
DATA = {"x": random(6, 2) * 3 + 5, "target": random(6, 2, seed=1)}


@pytest.mark.parametrize("form", FORMS)
def test_batch_statistics_are_used_and_tracked(form):
    steps, x = normalizing(*form), DATA["x"]
    np.testing.assert_allclose(steps(**DATA)["y"], (x - x.mean(0)) / x.std(0), atol=1e-5)
    np.testing.assert_allclose(steps.state["mean"], 0.1 * x.mean(0), rtol=1e-5)
    np.testing.assert_allclose(steps.state["var"], 0.9 + 0.1 * x.var(0, ddof=1), rtol=1e-5)
    before = steps.state
    steps(**DATA | {"x": x * np.nan})
    np.testing.assert_array_equal(steps.state["mean"], before["mean"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{"batchnorm": "frozen"}, {"freeze": ["scale", "bias"]}])
def test_frozen_statistics(form, options):
    steps = normalizing(*form, **options)
    np.testing.assert_allclose(steps(**DATA)["y"], DATA["x"], rtol=1e-4)
    assert "mean" not in steps.state


def test_a_batch_norm_sums_over_the_batch_five_times_in_a_step():
    text = "g (float[n, 3, 5] x) => (float[n, 3, 5] y) { m = Mul(x, w)  y = BatchNormalization(m, s, b, mean, v) }"
    stored = {name: random(3, seed=k) ** 2 for k, name in enumerate(["s", "b", "mean", "v"])}
    step = Steps(parse(text, w=random(3, 5), **stored), loss="mse", optimizer="sgd").model
    sums = [node for node in step.graph.node if node.op_type == "ReduceSum" and "BatchNormalization" in node.name]
    assert len(sums) == 5 * 2  # Each goes over the last axis, and then over the first.


def test_a_rounded_mean_does_not_spoil_the_gradient_before_a_batch_norm():
    """A shift of the input changes nothing, so the weights of a constant feature have no gradient."""
    text = "g (float16[n, 4] x) => (float16[n, 4] y) { h = MatMul(x, w)  y = BatchNormalization(h, s, b, mean, v) }"
    stored = {key: np.full(4, k + 1, np.float16) for k, key in enumerate(["s", "b", "mean", "v"])}
    steps = Steps(parse(text, w=np.eye(4, dtype=np.float16) + 0.25, **stored), loss="mse", optimizer="sgd")
    x, before = np.c_[random(32, 3), np.full(32, 30)].astype(np.float16), steps.state["w"]
    assert any(steps(1, x=x, target=x[:, [1, 2, 0, 0]])["step_applied"] for _ in range(16))  # The loss scale must fall.
    change = abs(steps.state["w"] - before)
    assert change[3].max() < 0.01 * change[:3].max()


@pytest.mark.parametrize("training", [0, 1])
def test_a_vector_is_one_channel(training):
    text = f"""g (float[n] x) => (float[n] y) {{
        y{", new_mean, new_v" * training} = BatchNormalization<training_mode = {training}>(x, s, b, mean, v) }}"""
    stored = {key: np.float32([k + 1]) for k, key in enumerate(["s", "b", "mean", "v"])}
    x, g = random(6), random(6, seed=1)
    normal = (x - x.mean()) / x.std()
    expected = (g - g.mean() - normal * (g * normal).mean()) / x.std() if training else g / 2
    got = run(ad.grad(parse(text, **stored), wrt="x"), x=x, y_grad=g)["x_grad"]
    np.testing.assert_allclose(got, expected, atol=1e-4)
