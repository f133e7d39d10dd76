"""Models run on onnxruntime 1.16, which is older than the package itself needs."""

import os
import sys

import pytest

import onnx_autodiff as ad
from tests.packaging.checkout import call
from tests.rules.test_cases import assert_same
from tests.runtime.needs import require
from tests.support.models import as_proto, parse, random, run
from tests.targets.elsewhere import Elsewhere, Failure
from tests.targets.steps import PROBLEMS

pytestmark = pytest.mark.network


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    require(sys.version_info < (3, 12), "Python 3.11, the last for which onnxruntime 1.16 was built")
    home, pins = tmp_path_factory.mktemp("old"), ["onnxruntime==1.16.3", "numpy==1.26.*"]
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", home, *pins)
    yield (runtime := Elsewhere("onnxruntime", os.environ | {"PYTHONPATH": str(home)}))
    runtime.close()


def test_steps_give_the_same_numbers(old, subtests):
    for name, problem in PROBLEMS.items():
        usual, feeds = problem.step("onnxruntime")
        for opset in (11, 17):
            with subtests.test(name, opset=opset):
                step = as_proto(ad.grad(problem.source, opset=opset, **problem.settings))
                assert_same(old.run(step, feeds), run(usual, feeds))

    text = """g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w)  s = Div(h, root)  e = Erf(s)  t = Add(e, one)
        p = Mul(h, t)  a = Mul(p, half)  m = ReduceMean<axes = [-1]>(a)  y = Sub(a, m) }"""
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5}
    source = parse(text, 13, 7, w=random(4, 4), **{name: random() * 0 + x for name, x in numbers.items()})
    feeds = {"x": random(3, 4), "y_grad": random(3, 4, seed=1)}
    assert_same(old.run(ad.grad(source), feeds), run(ad.grad(source, opset=21), feeds))
    with pytest.raises(Failure, match="IR version"):
        old.run(ad.grad(source, opset=21), feeds)
