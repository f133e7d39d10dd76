"""Loading a model as `Trainer` does, and comparing it with the plain graph."""

import platform

import numpy as np
import pytest

from onnx_autodiff.backends.native.kernel import IS_TUNED
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.backends.tailoring import load_tailored
from onnx_autodiff.graph.load import working_copy
from tests.support.models import run

VECTORS = ["widest", "without AVX-512", "without AVX"]
on_x86 = pytest.mark.skipif(not IS_TUNED, reason=f"onnxruntime's own products run on {platform.machine()}")


def tailored(model, kind, threads=2):
    session, kinds = load_tailored(working_copy(model), Runtime(threads=threads))
    assert kind is None or kind in kinds
    return session


def assert_alike(model, kind, *all_feeds, tolerance=0):
    session = tailored(model, kind)
    for feeds in all_feeds:
        got = session.run(feeds)
        for name, wanted in run(model, feeds).items():
            bound = tolerance and tolerance * max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            np.testing.assert_allclose(got[name], wanted, 0, bound, err_msg=name, strict=True)
