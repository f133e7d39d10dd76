"""`verify` on WebGPU and on OpenVINO passes what is right there, and fails what is wrong there."""

import importlib.util
import os
import sys

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Session
from onnx_autodiff.backends.worker import worker_of
from onnx_autodiff.verification.reference import single
from tests.runtime.needs import require
from tests.runtime.problems import classifier
from tests.support.command import assert_refuses, succeeds
from tests.support.devices import WEBGPU, webgpu
from tests.support.models import EXAMPLES, parse, random
from tests.verification import networks
from tests.verification.faults import altered, assert_passes, failed, scaled

external = pytest.mark.external


@pytest.fixture
def openvino():
    require(importlib.util.find_spec("openvino"), "openvino")
    return {"target": "openvino"}


@pytest.fixture(params=[WEBGPU, "OpenVINO"])
def runtime(request):
    """Its name in the report, and the options that choose it."""
    return request.param, {"provider": webgpu()} if request.param == WEBGPU else request.getfixturevalue("openvino")


def names(report):
    return [check.name for check in report.checks]


@external
def test_a_right_gradient_passes_and_one_percent_fails(runtime):
    (name, options), network = runtime, networks.bert
    derived = ad.grad(network(), target=options.get("target"))
    assert_passes(report := ad.verify(network(), derived, **options))
    assert f"runs on {name}" in names(report)
    assert failed(ad.verify(network(), scaled(derived, "w_grad", 1.01), **options)) == ["w"]


@external
def test_a_step_passes_and_a_wrong_update_fails(runtime):
    _, options = runtime
    step = ad.grad(classifier(), loss=["cross-entropy"], optimizer="adamw", target=options.get("target"))
    assert_passes(ad.verify(classifier(), step, **options))
    assert failed(ad.verify(classifier(), scaled(step, "b2_next", 1.01), **options)) == ["update matches the optimizer"]


@external
def test_a_gradient_that_is_wrong_only_in_32_bits_fails_there(runtime):
    """Both runtimes compute with int64 in 32 bits, WebGPU only if it is asked to."""
    name, options = runtime
    source = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Mul(x, w) }", w=random(4))
    derived = altered(ad.grad(source), "w_grad", "Mul", np.float32(1))
    derived.graph.initializer.remove(derived.graph.initializer[-1])
    factor = onnx.parser.parse_graph("""g () => () {
        big = Constant<value = int64 {1073741824}>()
        top = ReduceMax<keepdims = 0>(x)  same = Equal(top, top)  one = Cast<to = 7>(same)
        a = Mul(one, big)  b = Add(a, a)  c = Add(b, b)  d = Cast<to = 1>(c)
        e = Constant<value = float {4294967296}>()  f = Div(d, e)
    }""").node
    product = derived.graph.node.pop()
    product.input[1] = "f"
    derived.graph.node.extend([*factor, product])
    assert_passes(ad.verify(source, derived))
    narrow = {"provider_option": ["enableInt64=1"]} if name == WEBGPU else {}
    assert failed(ad.verify(source, derived, **options, **narrow)) == ["w"]


@external
def test_the_reference_uses_no_kernel_of_the_provider(monkeypatch):
    loaded, load = [], Session.__init__

    def spy(session, model, runtime, *options):
        loaded.append((isinstance(model, bytes) and b"probe" not in model, runtime.provider.name))
        load(session, model, runtime, *options)

    monkeypatch.setattr(Session, "__init__", spy)
    single._shared_session.cache_clear()
    assert_passes(ad.verify(classifier(), provider=webgpu()))
    assert (False, WEBGPU) in loaded
    assert {provider for is_one_node, provider in loaded if is_one_node} == {"CPUExecutionProvider"}


@external
def test_a_model_that_the_provider_leaves_to_the_cpu_is_refused():
    source = parse("g (double[n, 4] x) => (double[n, 4] y) { y = Mul(x, x) }")
    with pytest.raises(ad.UsageError, match="takes none of this model's nodes"):
        ad.verify(source, wrt=["x"], provider=webgpu())


@external
def test_grad_verifies_on_openvino_and_imports_no_telemetry(openvino, tmp_path, monkeypatch):
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'reported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    worker_of(os.getpid()).close()
    arguments = "grad", EXAMPLES / "mlp.onnx", "--target=openvino", "--verify", "--json", "-o", tmp_path / "g.onnx"
    assert "runs on OpenVINO" in [check["name"] for check in succeeds(*arguments).json["verification"]["checks"]]
    assert not (tmp_path / "reported").exists()


@external
def test_what_openvino_cannot_load_fails(openvino):
    source = parse("g (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }")
    report = ad.verify(source, ad.grad(source, wrt=["x"]), **openvino)
    assert "runs on OpenVINO" in failed(report)
    assert "Det" in report.checks[1].reason


@external
def test_random_nodes_cannot_be_judged_on_openvino(openvino):
    source = parse("g (float[n, 4] x) => (float[n, 4] y) { r = RandomUniformLike(x)  y = Mul(x, r) }")
    report = ad.verify(source, wrt=["x"], **openvino)
    assert [check.name for check in report.checks if check.status != "pass"] == ["runs on OpenVINO"]
    assert report.status == "inconclusive"


def test_without_openvino_the_commands_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    model = EXAMPLES / "mlp.onnx", "--target=openvino"
    assert_refuses(tmp_path, "pip install openvino", "verify", *model)
    assert_refuses(tmp_path, "pip install openvino", "grad", *model, "--verify", "-o", tmp_path / "g.onnx")
    assert "checked on the CPU only" in succeeds("verify", *model, "--provider=CPUExecutionProvider").out


def test_a_model_for_webgpu_is_checked_on_the_cpu_unless_the_provider_is_named():
    assert_passes(report := ad.verify(classifier(), target="webgpu"))
    assert f"checked on the CPU only: to run it on WebGPU, add --provider {WEBGPU}" in map(str, report.checks)


def test_cuda_is_verified_in_full_precision_unless_the_user_says_otherwise():
    cuda, own = "CUDAExecutionProvider", (("use_tf32", "1"),)
    assert Provider(cuda).in_full_precision().options == (("use_tf32", "0"),)
    assert Provider(cuda, own).in_full_precision().options == own
