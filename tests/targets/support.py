"""Comparing the PopART target with the default one, whose gradients the rule tests check against differences."""

import numpy as np
import onnx

import onnx_autodiff as ad
from tests.support.models import as_proto, random, run


def narrowed(arrays):
    return {name: array.astype(np.int32) if array.dtype == np.int64 else array for name, array in arrays.items()}


def assert_same_as_default(model, feeds, tolerance=2e-5, **options):
    """Every output and gradient must agree. Returns the model for PopART."""
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    floats = {name: y for name, y in run(model, feeds).items() if y.dtype.kind == "f"}
    feeds |= {f"{name}_grad": random(*y.shape, dtype=y.dtype) for name, y in floats.items()}
    derived = as_proto(ad.grad(model, of=list(floats), target="popart", **options))
    onnx.checker.check_model(derived, full_check=True)
    results = run(derived, narrowed(feeds))
    for name, want in narrowed(run(ad.grad(model, of=list(floats), **options), feeds)).items():
        np.testing.assert_allclose(results[name], want, rtol=5 * tolerance, atol=tolerance, strict=True, err_msg=name)
    return derived
