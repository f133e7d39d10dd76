"""The other derivative models, for PopART."""

import pytest

import onnx_autodiff as ad
from tests.support.models import EXAMPLES

OPTIONS = {"target": "popart", "dim": ["batch=2"]}


@pytest.mark.parametrize("transform", [ad.jvp, ad.hvp, ad.jacobian, ad.hessian])
def test_transforms(transform):
    ad.verify(EXAMPLES / "mlp.onnx", transform(EXAMPLES / "mlp.onnx", **OPTIONS)).raise_for_failure()


def test_per_sample_gradients():
    ad.verify(EXAMPLES / "mlp.onnx", per_sample=True, **OPTIONS).raise_for_failure()
