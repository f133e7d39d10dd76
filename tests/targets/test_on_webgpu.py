"""Written models on the WebGPU providers themselves, with a software adapter."""

import re

import numpy as np
import onnxruntime as ort
import pytest

import onnx_autodiff as ad
from tests.rules.runtime import CANNOT_RUN
from tests.support.devices import webgpu
from tests.support.models import EXAMPLES, as_proto, parse, random, run
from tests.targets.steps import PROBLEMS
from tests.targets.web import JSEP, browser

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def jsep():
    with browser(JSEP) as run_there:
        yield run_there


@pytest.fixture(scope="module")
def sessions():
    """Compiled shaders last as long as some session does."""
    return []


@pytest.fixture
def native(capfd, sessions):
    def run_there(model, feeds):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 1
        capfd.readouterr()
        sessions.append(ort.InferenceSession(model.SerializeToString(), options, [webgpu()], enable_fallback=False))
        names = [output.name for output in sessions[-1].get_outputs()]
        return dict(zip(names, sessions[-1].run(None, feeds))), capfd.readouterr().err

    return run_there


def assert_close(actual, expected):
    for name, want in expected.items():
        np.testing.assert_allclose(actual[name], want, rtol=2e-3, atol=2e-4, strict=True, err_msg=name)


def copies(log):
    return re.findall(r"Add Memcpy(From|To)Host", log)


@pytest.mark.parametrize(
    ("provider", "name"),
    [
        *(("native", name) for name in ("cnn", "large vocabulary", "images", "recurrent", "adamw")),
        *(("jsep", name) for name in ("small vocabulary", "recurrent")),
    ],
)
def test_a_step_is_right_and_makes_at_most_three_more_copies(provider, name, request):
    problem, run_there = PROBLEMS[name], request.getfixturevalue(provider)
    source = as_proto(problem.source)
    _, source_log = run_there(source, {x.name: problem.batch[x.name] for x in source.graph.input})
    results, log = run_there(*problem.step("webgpu"))
    assert_close(results, run(*problem.step("onnxruntime")))
    assert len(copies(log)) <= len(copies(source_log)) + 3
    assert copies(log).count("To") <= copies(source_log).count("To")


def test_the_copies_are_counted(native):
    assert "To" in copies(native(*PROBLEMS["adamw"].step("onnxruntime"))[1])


def test_a_step_that_is_not_finite_is_skipped(native):
    model, feeds = PROBLEMS["adamw"].step("webgpu")
    results, _ = native(model, feeds | {"target": np.full_like(feeds["target"], np.nan)})
    assert not results["step_applied"]
    np.testing.assert_array_equal(results["w1_next"], feeds["w1"])


def test_a_label_that_is_no_class_stops_the_step(native):
    model, feeds = PROBLEMS["accumulated"].step("webgpu")
    with pytest.raises(CANNOT_RUN, match="A label is no class"):
        native(model, feeds | {"target": feeds["target"] + 1})


def conv(settings):
    """JSEP needs the attributes that exporters write."""
    return f"y = Conv<dilations = [1, 1], {settings}>(x, w)"


# The nodes from x to y, the shape of x, and that of the weight w.
FAULTS = {
    "a backward Slice": ('y = GRU<hidden_size = 1, direction = "reverse">(x, w, w)', (3, 1, 1), (1, 3, 1)),
    "a Scan of fixed length": ("y = RNN<hidden_size = 2>(x, w, w)", (4, 3, 2), (1, 2, 2)),
    "uneven pads": (conv("pads = [2, 0, 0, 2], strides = [1, 1]"), (1, 2, 4, 4), (3, 2, 3, 3)),
    "pads that a stride leaves": (conv("pads = [1, 1, 1, 1], strides = [2, 2]"), (1, 2, 4, 4), (3, 2, 3, 3)),
    "two filters for a channel": (conv("group = 2, strides = [1, 1]"), (1, 2, 3, 3), (4, 1, 2, 2)),
    "a reversed CumSum": ("axis = Constant<value = int64 {1}>()  p = Mul(x, w)  y = CumSum(p, axis)", (2, 3), (3,)),
    "two summed labels": ('y = Einsum<equation = "bi,ijk->bjk">(x, w)', (2, 3), (3, 2, 2)),
    "a search of two lengths": (
        "p = Mul(x, w)  a = GlobalMaxPool(x)  b = GlobalMaxPool(p)  y = Add(a, b)",
        (1, 2, 3, 1),
        (1, 1, 1, 3),
    ),
    "one axis": ("y = ConvTranspose<dilations = [1], kernel_shape = [2], pads = [0, 0]>(x, w)", (1, 3, 4), (3, 3, 2)),
}


@pytest.mark.parametrize("provider", ["native", "jsep"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_default_target_avoids_the_known_faults(provider, fault, request):
    text, x, w = FAULTS[fault]
    source = parse(f"g (float{list(x)} x) => (float[] y) {{ {text} }}", w=random(*w))
    derived = as_proto(ad.grad(source, wrt="x"))
    feeds = {"x": random(*x), "y_grad": random(*run(source, x=random(*x))["y"].shape)}
    assert_close(request.getfixturevalue(provider)(derived, feeds)[0], run(derived, feeds))


@pytest.mark.parametrize("provider", ["wasm", "webgpu"])
@pytest.mark.parametrize("method", ["gradient", "gradcam", "integrated-gradients", "smoothgrad", "gradient-shap"])
def test_an_explanation_runs_in_the_browser(method, provider, jsep):
    options = {} if method in ("gradient", "gradcam") else {"steps": 4}
    options |= {"target": "webgpu"} if provider == "webgpu" else {}
    explainer, feeds = ad.explain(EXAMPLES / "cnn.onnx", method=method, **options), {"image": random(2, 3, 16, 16)}
    assert_close(jsep(explainer, feeds, executionProviders=[provider])[0], run(explainer, feeds))
