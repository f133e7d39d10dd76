"""The tables of kernels: reading them, and holding them equal to what the runtimes do."""

import importlib.util

import onnxruntime as ort
import pytest

import onnx_autodiff as ad
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.targets.kernels.cuda import CUDA
from onnx_autodiff.targets.kernels.openvino import OPENVINO
from onnx_autodiff.targets.kernels.table import Kernels
from onnx_autodiff.targets.kernels.webgpu import JSEP, WEBGPU
from tests.runtime.needs import require
from tests.support.command import succeeds
from tests.support.models import EXAMPLES, parse, random, write
from tests.targets.kernels import ASK, rows_of
from tests.targets.steps import PROBLEMS

MODEL = """g (float[3] x, int64[3] i, bool c) => (float[3] y) {
    [add] a = Add(x, x)
    [count] j = Add(i, i)
    [cast] k = CastLike(j, x)
    [call] b = local.f(a)
    [fused] d = com.microsoft.Gelu(b)
    [if] y = If(c) <then_branch = t () => (float[3] p) { [inner] p = Neg(d) },
                    else_branch = e () => (float[3] q) { [old] q = Abs(k) }>
}
<domain: "local", opset_import: ["" : 21]> f (x) => (y) { [called] y = Sin(x) }"""


def gaps(opset):
    table = Kernels("a runtime", "1.0", {"": "If Abs:11-17", "T=f32,f16": "Add", "T1=f32,i64 T2=f32": "Cast"})
    return {node.name: why for node, why in table.gaps(prepared_copy(parse(MODEL)), opset).items()}


def test_gaps_are_found_by_operator_opset_and_type_at_any_depth():
    always = {"count": "no kernel for int64", "inner": "no kernel", "called": "no kernel"}
    assert gaps(17) == always
    assert gaps(18) == always | {"old": "no kernel at opset 18"}


@pytest.mark.parametrize("name", PROBLEMS)
def test_by_its_table_cuda_has_every_node_that_the_default_target_adds_to_a_step(name):
    report = ad.inspect(PROBLEMS[name].source, **PROBLEMS[name].settings)
    assert not report.blockers
    assert [entry for entry in report.fallbacks if entry.added] == []


@pytest.fixture
def odd_model(tmp_path):
    text = """g (float[n, 2, 2] x) => (float[n] y) {
        p = Mul(x, w)  [one] a = Selu(p)  [two] b = Selu(a)  [det] y = Det(b)
    }"""
    return write(parse(text, w=random(2, 2)), tmp_path / "odd.onnx")


def test_inspect_tells_the_sources_nodes_from_those_that_are_added(odd_model):
    entries = succeeds("inspect", odd_model, "--target", "webgpu", "--json").json["fallbacks"]
    assert {
        "runtime": "JSEP",
        "operator": "Selu",
        "reason": "no kernel",
        "added": False,
        "nodes": ["one", "two"],
    } in entries
    assert {name for entry in entries if entry["added"] for name in entry["nodes"]} == {"det"}
    assert "the source's one and 1 more" in succeeds("inspect", odd_model, "--target", "webgpu").out
    assert "would keep the model from loading" in succeeds("inspect", odd_model, "--target", "openvino").out


def test_for_the_default_target_inspect_says_one_line_of_cuda_at_most(odd_model):
    (line,) = [
        line for line in succeeds("inspect", odd_model).out.splitlines() if "CUDA" in line or "no kernel" in line
    ]
    assert "would fall back to the CPU" in line
    assert "the source's det" in succeeds("inspect", odd_model, "--all").out
    assert "CUDA" not in succeeds("inspect", EXAMPLES / "mlp.onnx").out


def test_ops_notes_what_a_runtime_lacks():
    notes = {entry.operator: entry.note for entry in ad.ops("webgpu")}
    assert (notes["Add"], notes["Max"], notes["Conv"]) == ("", "not on JSEP", "on JSEP up to opset 21")


@pytest.mark.external
@pytest.mark.parametrize(("runtime", "table"), [("webgpu", WEBGPU), ("jsep", JSEP), ("openvino", OPENVINO)])
def test_a_table_is_what_its_runtime_does(runtime, table):
    require(runtime != "openvino" or importlib.util.find_spec("openvino"), "openvino")
    assert rows_of(ASK[runtime]()) == table.rows


@pytest.mark.external
@pytest.mark.skipif("CUDAExecutionProvider" not in ort.get_available_providers(), reason="needs onnxruntime-gpu")
def test_the_table_of_cuda_is_its_registry():
    assert rows_of(ASK["cuda"]()) == CUDA.rows
