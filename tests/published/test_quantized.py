"""Quantized operators: refused without `straight_through`, and with it, differentiated as the floats they stand for."""

import re

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.emit.call import Call
from onnx_autodiff.primitives import registry
from tests.support.models import op_types, output_names, parse, random, run

pytestmark = pytest.mark.filterwarnings("ignore::onnx_autodiff.AutodiffWarning")


def levels(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 60, shape).astype(dtype)


STORED = {
    "s": np.float32(0.02),
    "z": np.uint8(120),
    "t": np.float32(0.05),
    "u": np.uint8(100),
    "p": np.float32(1 / 256),
    "w": levels(4, 3) - 30,
    "kernel": levels(3, 2, 2, 2) - 30,
    "wz": np.int8([1, 1, 1]),
    "one": np.int8(1),
    "ws": np.float32([0.01, 0.02, 0.03]),
    "b": np.int32([500, -900, 40]),
    "bias": random(3),
    "nil": np.uint8(0),
    "wt": levels(3, 4) - 30,
    "other": levels(4, dtype=np.uint8) * 4,
    "choice": np.array([True, False] * 2),
    "rows": np.float32([0.02, 0.01]),
    "blocks": np.float32([[0.2, 0.3], [0.1, 0.4]]),
    "qkv": levels(4, 12) - 30,
    "qkv_bias": random(12),
    "mask": np.int32([[1, 1, 0], [1, 1, 1]]),
    "pads": [0, 1, 0, 2],
    "zb": np.int8([[0, 1], [2, 3]]),
}
MATRIX, IMAGE = (2, 4), (1, 2, 4, 4)


def between(middle, scale="t, u"):
    return f"q = QuantizeLinear(x, s, z) {middle} y = DequantizeLinear(r, {scale})"


def dynamic(product):
    return f"q, qs, qz = DynamicQuantizeLinear(x) r = {product} f = Cast<to = 1>(r) y = Mul(f, qs)"


GRAPHS = [
    ("r = QuantizeLinear(x, s, z) y = DequantizeLinear(r, s, z)", MATRIX),
    ("r = QuantizeLinear<axis = 0>(x, rows) y = DequantizeLinear<axis = 0>(r, rows)", MATRIX),
    (
        "r = QuantizeLinear<block_size = 2>(x, blocks, zb) y = DequantizeLinear<block_size = 2>(r, blocks, zb)",
        MATRIX,
    ),
    ("r = com.microsoft.QuantizeLinear(x, s, z) y = com.microsoft.DequantizeLinear(r, s, z)", MATRIX),
    (between("m = MaxPool<kernel_shape = [2, 2]>(q) n = Transpose(m) r = Flatten(n)"), IMAGE),
    (between("m, n = Split<axis = 1, num_outputs = 2>(q) o = Concat<axis = 0>(n, m) r = Pad(o, pads, z)"), MATRIX),
    (between("r = QLinearMatMul(q, s, z, w, ws, wz, t, u)"), MATRIX),
    (between("r = QLinearConv<pads = [1, 0, 0, 1]>(q, s, z, kernel, ws, wz, t, u, b)"), IMAGE),
    (between("r = com.microsoft.QLinearConv<channels_last = 1>(q, s, z, kernel, ws, wz, t, u, b)"), (1, 4, 4, 2)),
    (between("r = com.microsoft.QGemm<transB = 1, alpha = 0.5>(q, s, z, wt, ws, wz, b, t, u)"), MATRIX),
    ("q = QuantizeLinear(x, s, z) y = com.microsoft.QGemm(q, s, z, w, ws, wz, b)", MATRIX),
    (between("r = com.microsoft.QLinearAdd(q, s, z, other, s, u, t, u)"), MATRIX),
    (between("r = com.microsoft.QLinearMul(q, s, z, other, s, u, t, u)"), MATRIX),
    (between("r = com.microsoft.QLinearWhere(choice, q, s, z, other, s, u, t, u)"), MATRIX),
    (between("r = com.microsoft.QLinearConcat<axis = 1>(t, u, q, s, z, q, t, u)"), MATRIX),
    (between("r = com.microsoft.QLinearSigmoid(q, s, z, p, nil)", "p"), MATRIX),
    (between("r = com.microsoft.QLinearLeakyRelu<alpha = 0.3>(q, s, z, t, u)"), MATRIX),
    (between("r = com.microsoft.QLinearSoftmax<opset = 13, axis = -1>(q, s, z, p, nil)", "p"), MATRIX),
    (between("r = com.microsoft.QLinearSoftmax<opset = 11, axis = 2>(q, s, z, p, nil)", "p"), IMAGE),
    (between("r = com.microsoft.QLinearGlobalAveragePool<channels_last = 1>(q, s, z, t, u)"), IMAGE),
    (between("r = com.microsoft.QLinearAveragePool<kernel_shape = [2, 2]>(q, s, z, t, u)"), IMAGE),
    (dynamic("MatMulInteger(q, w, qz, wz)"), MATRIX),
    (dynamic("ConvInteger(q, kernel, qz, one)"), IMAGE),
    (
        "q, qs, qz = DynamicQuantizeLinear(x) "
        "y = com.microsoft.QAttention<num_heads = 2>(q, qkv, qkv_bias, qs, s, mask, qz, one)",
        (2, 3, 4),
    ),
    ("y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, bias)", MATRIX),
    ("q, qs, qz = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(q, w, qs, ws, qz, wz, bias)", MATRIX),
]
each_graph = pytest.mark.parametrize(("text", "shape"), GRAPHS, ids=[text for text, _ in GRAPHS])


def model_of(text, shape=MATRIX, **stored):
    used = {name: value for name, value in STORED.items() if name in re.findall(r"(\w+)[,)]", text)}
    sizes = ", ".join(["N", *map(str, shape[1:])])
    model = parse(f"g (float[{sizes}] x) => (float[] y) {{ {text} }}", **used, **stored)
    y = run(model, x=random(*shape))["y"]
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * y.ndim))
    return model


def gradient(model, x, seed, **options):
    return run(ad.grad(model, wrt=["x"], **options), x=np.float32(x), y_grad=np.float32(seed))["x_grad"]


@each_graph
def test_the_refusal_names_the_flag(text, shape):
    with pytest.raises(ad.NotDifferentiableError, match="--straight-through"):
        ad.grad(model_of(text, shape), wrt=["x"])


@each_graph
def test_the_gradient_verifies(text, shape):
    ad.verify(model_of(text, shape), wrt=["x"], straight_through=True, data={"x": random(*shape)}).raise_for_failure()


@each_graph
def test_the_float_twins_compute_what_the_kernels_do(text, shape, monkeypatch):
    """`verify` differentiates the same twins, so only this test ties them to onnxruntime."""
    model, x = model_of(text, shape), random(*shape)
    y = run(model, x=x)["y"]
    np.testing.assert_array_equal(run(ad.grad(model, wrt=["x"], straight_through=True), x=x, y_grad=y)["y"], y)

    def surrogate_unless_rounding(n: Call):
        return n.inputs[0] if n.inputs[0].value.producer().op_type == "Round" else n.inputs[-1]

    monkeypatch.setitem(registry.GENERAL, "StraightThrough", surrogate_unless_rounding)
    twin = run(ad.grad(model, wrt=["x"], straight_through=True), x=x, y_grad=y)["y"]
    # One level of the result, or where the input is quantized dynamically, the rounding of the input.
    step = 0.01 * np.abs(y).max() if "Dynamic" in text else STORED["p" if "nil" in text else "t"]
    np.testing.assert_allclose(twin, y, atol=1.01 * step)


def test_the_gradient_passes_only_within_the_range():
    model = model_of("r = QuantizeLinear(x, s, z) y = DequantizeLinear(r, s, z)")
    x = [[-2.42, -2.405, 0.3, 2.7], [2.705, 2.72, 0, 100]]  # The levels span -2.4 to 2.7, in steps of 0.02.
    np.testing.assert_allclose(
        gradient(model, x, np.full(MATRIX, 3), straight_through=True), [[0, 3, 3, 3], [3, 0, 3, 0]]
    )


@pytest.mark.parametrize(("dtype", "largest"), [("INT4", 7), ("UINT16", 65535), ("FLOAT8E4M3FN", 448)])
def test_the_range_is_that_of_the_type(dtype, largest):
    zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype)))
    model = model_of(
        "r = QuantizeLinear(x, unit, zero) y = DequantizeLinear(r, unit, zero)", unit=np.float32(1), zero=zero
    )
    found = gradient(model, [[1, largest, largest + 1, -largest - 2]], np.ones((1, 4)), straight_through=True)
    np.testing.assert_array_equal(found, [[1, 1, 0, 0]])


def test_a_dynamic_product_has_the_gradient_of_a_float_one():
    found = gradient(
        model_of(dynamic("MatMulInteger(q, w, qz, wz)")), random(2, 4), random(2, 3), straight_through=True
    )
    np.testing.assert_allclose(found, random(2, 3) @ (STORED["w"] - 1).T, rtol=1e-5)


@pytest.mark.parametrize("per_gate", [(), (12,)])
def test_a_dynamic_lstm_has_the_gradient_of_a_float_one(per_gate):
    scale, zero = np.abs(random(2, *per_gate)) / 100, np.zeros((2, *per_gate), np.int8)
    stored = {"w": levels(2, 4, 12) - 30, "r": levels(2, 3, 12) - 30}
    text = 'g (float[5, 2, 4] x) => (float[5, 2, 2, 3] y, float[2, 2, 3] c) {{ y, "", c = {}<{}>(x, w, r, b{}) }}'
    settings, b = 'hidden_size = 3, direction = "bidirectional"', random(2, 24)
    real = {name: (weight * scale.reshape(2, 1, -1)).swapaxes(1, 2) for name, weight in stored.items()}
    plain = parse(text.format("LSTM", settings, ""), **real, b=b)
    text = text.format("com.microsoft.DynamicQuantizeLSTM", settings, ', "", "", "", "", s, z, s, z')
    quantized = parse(text, **stored, b=b, s=scale, z=zero)
    with pytest.raises(ad.NotDifferentiableError, match="--straight-through"):
        ad.grad(quantized, wrt=["x"])
    feeds = {"x": random(5, 2, 4), "y_grad": random(5, 2, 2, 3), "c_grad": random(2, 2, 3)}
    expected, found = (run(ad.grad(m, wrt=["x", "b"], straight_through=True), feeds) for m in (plain, quantized))
    np.testing.assert_allclose(found["y"], expected["y"], atol=0.02)
    for name in ("x_grad", "b_grad"):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5)
    ad.verify(quantized, wrt=["x"], straight_through=True).raise_for_failure()


def test_round_is_crossed_only_with_the_flag():
    model, x = model_of("r = Round(x) y = Mul(r, x)"), random(2, 4)
    np.testing.assert_allclose(gradient(model, x, np.ones(MATRIX)), x.round())
    np.testing.assert_allclose(gradient(model, x, np.ones(MATRIX), straight_through=True), x.round() + x)


def test_a_float_weight_behind_a_quantizer_is_a_weight():
    text = "q = QuantizeLinear<axis = 1>(weight, ws, wz) d = DequantizeLinear<axis = 1>(q, ws, wz) y = MatMul(x, d)"
    derived = ad.grad(model_of(text, weight=random(4, 3) / 4), straight_through=True)
    assert output_names(derived) == ["y", "weight_grad"]
    found = run(derived, x=random(2, 4), y_grad=random(2, 3))["weight_grad"]
    np.testing.assert_allclose(found, random(2, 4).T @ random(2, 3), rtol=1e-5)


def test_a_frozen_weight_needs_no_flag_and_stays_quantized():
    model = model_of("d = DequantizeLinear<axis = 1>(w, ws, wz) y = MatMul(x, d)")
    assert "DequantizeLinear" in op_types(ad.grad(model))
    weight = (STORED["w"] - 1) * STORED["ws"]
    np.testing.assert_allclose(gradient(model, random(2, 4), random(2, 3)), random(2, 3) @ weight.T, rtol=1e-5)


def test_a_quantized_region_inside_a_branch():
    branch = "b () => (float[] o) { q = QuantizeLinear(x, s, z) o = DequantizeLinear(q, s, z) }"
    model = model_of(
        f"c = Greater(s, p) y = If<then_branch = {branch}, else_branch = e () => (float[] n) {{ n = Neg(x) }}>(c)"
    )
    np.testing.assert_allclose(
        gradient(model, np.zeros(MATRIX), random(2, 4), straight_through=True), random(2, 4), rtol=1e-6
    )


def test_integers_that_cannot_be_followed_are_refused_beside_a_live_path():
    model = model_of(between("m = BitwiseNot(q) r = Concat<axis = 0>(q, m)"))
    with pytest.raises(ad.NotDifferentiableError, match=r"cannot follow them.*--stop-gradient 'x'"):
        ad.grad(model, wrt=["x"], straight_through=True)


def test_the_bias_of_a_packed_product_is_a_weight_and_its_scales_are_not():
    text = 'y = com.microsoft.MatMulNBits<K = 16, N = 3, block_size = 16>(x, packed, scales, "", "", bias)'
    stored = {"packed": levels(3, 1, 8, dtype=np.uint8), "scales": random(3, 1), "bias": random(3)}
    derived = ad.grad(parse(f"g (float[2, 16] x) => (float[2, 3] y) {{ {text} }}", **stored))
    assert output_names(derived) == ["y", "bias_grad"]
    np.testing.assert_allclose(run(derived, x=random(2, 16), y_grad=random(2, 3))["bias_grad"], random(2, 3).sum(0))


@pytest.mark.parametrize(
    "text",
    [
        "d = DequantizeLinear(w, s, one) r = Transpose(d) y = Mul(x, r)",
        "m = Gather<axis = 1>(w, picks) d = DequantizeLinear(m, s, one) r = Transpose(d) y = Add(x, r)",
        "q = QuantizeLinear(x, s, one) d = DequantizeLinear(q, s, one) y = MatMul(d, weight)",
    ],
)
def test_onnxruntime_loads_signed_levels_that_are_reshaped(text):
    """By the source, whose opset is raised, or by the backward pass."""
    stored = {name: STORED[name] for name in ("w", "s", "one")} | {"weight": random(4, 5)}
    model = parse(f"g (float[2, 3, 4] x, int64[3] picks) => (float[] y) {{ {text} }}", opset=17, **stored)
    report = ad.verify(model, wrt=["x", "weight"], allow_zero=True, straight_through=True, data={"picks": np.arange(3)})
    report.raise_for_failure()
