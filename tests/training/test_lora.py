"""Adapters: they start as nothing, train alone, and are exported merged or as branches."""

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.transforms.grad import build_gradient
from onnx_autodiff.transforms.options import GradOptions
from tests.support.models import as_proto, input_names, op_types, parse, random, run
from tests.training.loop import Steps

INTEGERS = np.random.default_rng(0).integers(0, 100, (16, 3))
# The nodes, the shape of x, the stored tensors, and whether the adapter can be merged.
LAYERS = {
    "MatMul": ("y = MatMul(x, w)", (2, 5, 4), {"w": random(4, 3)}, True),
    "weight on the left": ("y = MatMul(w, x)", (4, 5), {"w": random(3, 4)}, True),
    "transposed weight": ("t = Transpose(w)  y = MatMul(x, t)", (5, 4), {"w": random(3, 4)}, True),
    "Gemm": ("y = Gemm<transB = 1, alpha = 0.5>(x, w, b)", (5, 4), {"w": random(3, 4), "b": random(3)}, True),
    "Gemm, x transposed": ("y = Gemm<transA = 1>(x, w, b)", (4, 5), {"w": random(4, 3), "b": random(3)}, True),
    "Gemm, on the left": (
        "y = Gemm<transA = 1, transB = 1>(w, x, b)",
        (5, 4),
        {"w": random(4, 3), "b": random(5)},
        True,
    ),
    "Conv": ("y = Conv<strides = [2, 1], pads = [1, 0, 1, 1]>(x, w)", (2, 3, 6, 5), {"w": random(4, 3, 3, 2)}, True),
    "read both ways": ("h = MatMul(x, w)  t = Transpose(w)  y = MatMul(h, t)", (5, 4), {"w": random(4, 3)}, True),
    "also read otherwise": ("h = MatMul(x, w)  y = Add(h, w)", (4, 4), {"w": random(4, 3)}, False),
    "DequantizeLinear": (
        "d = DequantizeLinear(w_quantized, s)  y = MatMul(x, d)",
        (5, 16),
        {"w_quantized": INTEGERS.astype(np.int8), "s": np.float32(0.01)},
        False,
    ),
    "MatMulNBits": (
        "y = com.microsoft.MatMulNBits<K = 16, N = 3, bits = 4, block_size = 16>(x, w_Q4, s)",
        (2, 5, 16),
        {"w_Q4": INTEGERS[:8].astype(np.uint8).reshape(3, 1, 8), "s": np.float32([0.1, 0.2, 0.3])},
        False,
    ),
}


@pytest.mark.parametrize(("nodes", "shape", "stored", "merges"), LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("opset", [11, 21])
def test_training_and_export(nodes, shape, stored, merges, opset):
    free = ", ".join("?" * len(shape))
    source, x = parse(f"g (float{list(shape)} x) => (float[{free}] y) {{ {nodes} }}", opset, **stored), random(*shape)
    before = run(source, x=x)["y"]
    steps = Steps(source, loss="mse", optimizer="adam", lora="w" if "w" in stored else "*w", lora_rank=2, lora_alpha=3)
    name = next(iter(stored))
    assert {key for key in steps.state if "exp_avg" not in key and not key.startswith("optimizer.")} == {
        f"{name}.lora_A",
        f"{name}.lora_B",
    }
    results = [steps(0.02, x=x, target=0 * before) for _ in range(10)]
    np.testing.assert_allclose(results[0]["y"], before, atol=1e-5)
    assert results[-1]["loss"] < 0.95 * results[0]["loss"]

    exported = ad.export(source, steps.state)
    onnx.checker.check_model(exported, full_check=True)
    assert (op_types(exported) == op_types(source)) == merges and exported.opset_import == source.opset_import
    np.testing.assert_allclose(run(exported, x=x)["y"], steps(0, x=x, target=before)["y"], atol=1e-4)


BLOCK = parse(
    "g (float[N, 4] x) => (float[N, 3] y) { n = LayerNormalization(x, gain)  h = MatMul(n, w)  y = Add(h, bias) }",
    gain=random(4),
    w=random(4, 3),
    bias=random(3),
)


def test_the_adapter_is_the_papers():
    derived, x = ad.grad(BLOCK, lora="w", weights="inputs"), random(5, 4)
    state = ad.initial_state(derived, BLOCK) | {"w.lora_B": random(3, 8)}
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * random(4)
    expected = normal @ (random(4, 3) + 16 / 8 * (state["w.lora_B"] @ state["w.lora_A"]).T) + random(3)
    np.testing.assert_allclose(run(derived, state, x=x, y_grad=random(5, 3))["y"], expected, atol=1e-4)
    np.testing.assert_allclose(run(ad.export(BLOCK, state), x=x)["y"], expected, atol=1e-4)


def test_what_cannot_take_an_adapter_is_listed_and_wrt_adds_to_them():
    derived, summary = build_gradient(BLOCK, GradOptions.of_keywords(lora="@weights", wrt="bias"))
    assert [info.name for info in summary.wrt] == ["bias", "w.lora_A", "w.lora_B"]
    assert [(entry.name, entry.reason) for entry in summary.skipped] == [("gain", "cannot take an adapter")]
    transposed = [node.input[0] for node in as_proto(derived).graph.node if node.op_type == "Transpose"]
    assert "w" not in transposed and len(as_proto(derived).graph.initializer) == 6
    with pytest.raises(ad.UsageError, match=r"'gain', which no MatMul.*'w'"):
        ad.grad(BLOCK, lora="gain")


def test_a_decoder_needs_no_caches():
    source = parse(
        """g (int64[B, T] ids, float[B, P, 4] past_key) => (float[B, ?, 4] present, float[B, T, 7] logits)
        <int64[1] time = {1}> {
            e = Gather(table, ids)  k = MatMul(e, w)  present = Concat<axis = 1>(past_key, k)
            context = ReduceMean(present, time)  h = Add(e, context)  logits = MatMul(h, head) }""",
        table=random(7, 4),
        w=random(4, 4),
        head=random(4, 7),
    )
    source.graph.input[1].name = source.graph.node[2].input[0] = "past_key_values.0.key"
    source.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "B"
    derived, ids = ad.grad(source, loss="causal-lm", lora="w"), np.array([[1, 2, 3], [4, 5, 6]])
    assert input_names(derived) == ["ids", "past_key_values.0.key", "target"]
    for past in (np.zeros((2, 0, 4), np.float32), random(2, 5, 4)):
        fed = {"past_key_values.0.key": past}
        got = run(derived, fed if past.size else {}, ids=ids, target=ids)["logits"]
        np.testing.assert_allclose(got, run(source, fed, ids=ids)["logits"], atol=1e-5)
