"""The tables of kernels: reading them, and holding them equal to what the runtimes do."""

import importlib.util

import onnxruntime as ort
import pytest

from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.targets.kernels.cuda import CUDA
from onnx_autodiff.targets.kernels.openvino import OPENVINO
from onnx_autodiff.targets.kernels.table import Kernels
from onnx_autodiff.targets.kernels.webgpu import JSEP, WEBGPU
from tests.runtime.needs import require
from tests.support.models import parse
from tests.targets.kernels import ASK, rows_of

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
    table = Kernels("a runtime", {"": "If Abs:11-17", "T=f32,f16": "Add", "T1=f32,i64 T2=f32": "Cast"})
    return {node.name: why for node, why in table.gaps(prepared_copy(parse(MODEL)), opset).items()}


def test_gaps_are_found_by_operator_opset_and_type_at_any_depth():
    always = {"count": "no kernel for int64", "inner": "no kernel", "called": "no kernel"}
    assert gaps(17) == always
    assert gaps(18) == always | {"old": "no kernel at opset 18"}


@pytest.mark.external
@pytest.mark.parametrize(("runtime", "table"), [("webgpu", WEBGPU), ("jsep", JSEP), ("openvino", OPENVINO)])
def test_a_table_is_what_its_runtime_does(runtime, table):
    require(runtime != "openvino" or importlib.util.find_spec("openvino"), "openvino")
    assert rows_of(ASK[runtime]()) == table.rows


@pytest.mark.external
@pytest.mark.skipif("CUDAExecutionProvider" not in ort.get_available_providers(), reason="needs onnxruntime-gpu")
def test_the_table_of_cuda_is_its_registry():
    assert rows_of(ASK["cuda"]()) == CUDA.rows
