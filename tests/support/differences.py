"""Checking a float64 model's gradient against central differences, with nothing but onnxruntime."""

import numpy as np
import onnx

import onnx_autodiff as ad
from tests.support.models import random, run, session

STEP = 1e-6


def assert_matches_differences(model, feeds, **options):
    """Differentiate by every float input, and return the derived model."""
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    wrt = [name for name, value in feeds.items() if value.dtype == np.float64]
    outputs, source = run(model, feeds), session(model)
    seeds = {name: random(*y.shape, seed=7, dtype=np.float64) for name, y in outputs.items() if y.dtype == np.float64}
    derived = ad.grad(model, wrt=wrt, of=list(seeds), allow_zero=True, **options)
    onnx.checker.check_model(derived, full_check=True)
    results = run(derived, feeds, **{f"{name}_grad": seed for name, seed in seeds.items()})

    def objective(name, value):
        ys = source.run(list(seeds), {**feeds, name: np.asarray(value)})
        return sum(np.sum(y * seed) for y, seed in zip(ys, seeds.values()))

    for name, y in outputs.items():
        np.testing.assert_allclose(results[name], y, rtol=1e-12, atol=1e-12, err_msg=name)
    for name in wrt:
        x, got = feeds[name], results[f"{name}_grad"]
        steps = STEP * np.eye(x.size).reshape(x.size, *x.shape)
        slopes = [(objective(name, x + step) - objective(name, x - step)) / (2 * STEP) for step in steps]
        np.testing.assert_allclose(got, np.reshape(slopes, x.shape), rtol=1e-5, atol=1e-7, strict=True, err_msg=name)
    return derived
