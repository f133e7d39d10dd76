"""What a step model does besides the optimizer's formula."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import input_names, output_names, parse, random, run
from tests.training.loop import Steps, batch, mlp

WEIGHTS = ("w1", "b1", "w2", "b2")


def assert_same_state(actual, expected, names=None, atol=1e-6):
    for name in names or expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=atol, err_msg=name)


def gradients(**feeds):
    results = run(ad.grad(mlp(), loss="mse"), feeds)
    return {name: results[f"{name}_grad"] for name in WEIGHTS}


def test_the_names_of_inputs_and_outputs():
    steps = Steps(mlp(), loss="mse", optimizer="adamw", wrt="w2")
    state = {"w2", "w2.exp_avg", "w2.exp_avg_sq", "optimizer.step"}
    assert set(steps.state) == state
    assert set(input_names(steps.model)) == {"x", "target", "learning_rate", *state}
    assert set(output_names(steps.model)) == {"y", "loss", "step_applied", *(f"{name}_next" for name in state)}


def test_lamb_moves_each_weight_by_the_rate_times_its_norm():
    steps = Steps(mlp(), loss="mse", optimizer="lamb")
    before, grads = steps.state, gradients(**batch(0))
    steps(0.1, **batch(0))
    for name, g in grads.items():
        direction = g / (abs(g) + 1e-6) + 0.01 * before[name]
        expected = before[name] - 0.1 * np.linalg.norm(before[name]) * direction / np.linalg.norm(direction)
        np.testing.assert_allclose(steps.state[name], expected, atol=1e-6)


def test_clipping_and_no_decay():
    steps = Steps(mlp(), loss="mse", optimizer="sgd", clip_norm=0.01, weight_decay=0.5, no_decay="b*")
    before, grads = steps.state, gradients(**batch(0))
    factor = 0.01 / np.sqrt(sum((g**2).sum() for g in grads.values()))
    steps(1, **batch(0))
    kept = {name: before[name] * (0.5 if name.startswith("w") else 1) for name in grads}
    assert_same_state(steps.state, {name: kept[name] - factor * g for name, g in grads.items()})


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulating_equals_a_larger_batch(reduction):
    options = {"loss": "mse", "optimizer": "sgd", "momentum": 0.9, "clip_norm": 5, "reduction": reduction}
    whole, parts = Steps(mlp(), **options), Steps(mlp(), accumulate=4, **options)
    for seed in range(3):
        before = whole.state
        whole(**batch(seed))
        for start in range(0, 8, 2):
            assert_same_state(parts.state, before)
            parts(**{name: array[start : start + 2] for name, array in batch(seed).items()})
    assert_same_state(parts.state, whole.state)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_that_is_not_finite_changes_nothing(poison, accumulate):
    steps, bad = Steps(mlp(), loss="mse", optimizer="adam", accumulate=accumulate), batch(1)
    assert steps(**batch(0))["step_applied"]
    before, bad["target"][3] = steps.state, poison
    assert not steps(**bad)["step_applied"]
    assert_same_state(steps.state, before, atol=0)


def test_float64_stays_float64():
    steps = Steps(mlp(np.float64), loss="mse", optimizer="adamw", clip_norm=1)
    assert steps(**batch(0, dtype=np.float64))["loss"].dtype == steps.state["w1.exp_avg"].dtype == np.float64


def test_float16_has_master_weights_and_a_loss_scale():
    half, single = (Steps(mlp(dtype), loss="mse", optimizer="sgd") for dtype in (np.float16, np.float32))
    assert (half.state["w1"].dtype, half.state["optimizer.loss_scale"]) == (np.float32, 2**16)
    start, data = half.state, batch(0, dtype=np.float16)
    assert not half(**data | {"target": data["target"] + np.inf})["step_applied"]
    assert_same_state(half.state, start | {"optimizer.loss_scale": 2**15}, atol=0)
    half.state["optimizer.loss_scale"] = np.array(256, np.float32)
    single.state = {name: start[name] for name in single.state}
    for _ in range(30):
        half(1e-5, **data), single(1e-5, **batch(0))
    # Each step is far smaller than the spacing of float16.
    np.testing.assert_allclose(half.state["w2"] - start["w2"], single.state["w2"] - start["w2"], rtol=0.02, atol=1e-6)

    scale, half.state["optimizer.growth_tracker"] = half.state["optimizer.loss_scale"], np.array(1999, np.int32)
    half(1e-5, **batch(0, dtype=np.float16))
    assert (half.state["optimizer.loss_scale"], half.state["optimizer.growth_tracker"]) == (2 * scale, 0)


def test_the_halves_of_a_split_step_make_the_same_step():
    model = parse(
        """g (float[N, 3] x) => (float[N, 3] y) <bool on = {1}, float ratio = {0.3}> {
            n = BatchNormalization(x, scale, bias, mean, var)  y = Dropout(n, ratio, on) }""",
        **{name: random(3, seed=seed) ** 2 for seed, name in enumerate(("scale", "bias", "mean", "var"))},
    )
    whole, data = Steps(model, loss="mse", optimizer="adam"), {"x": random(5, 3), "target": random(5, 3, seed=1)}
    gradient, update = ad.grad(model, loss="mse", optimizer="adam", split=True)
    values = whole.state | data | {"learning_rate": np.float32(0.01)}
    for half in (gradient, update):
        values |= run(half, {name: values[name] for name in input_names(half)})
    assert "x" not in input_names(update) and "scale.exp_avg" not in input_names(gradient)
    assert output_names(gradient) == ["y", "loss", "scale_grad", "bias_grad", "mean_observed", "var_observed"]
    assert_same_state(values, whole(**data), atol=0)
