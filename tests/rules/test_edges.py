import numpy as np
import pytest

import onnx_autodiff as ad
from tests.rules.edges import EDGES
from tests.support.models import parse, random, run


@pytest.mark.parametrize("edge", EDGES, ids=repr)
def test_gradient_at_an_edge(edge):
    results = run(ad.grad(edge.model(), wrt=list(edge.gradients)), edge.case.feeds())
    for name, expected in edge.gradients.items():
        np.testing.assert_allclose(results[f"{name}_grad"], expected, rtol=1e-6, atol=1e-6, strict=True, err_msg=name)


@pytest.mark.parametrize("operator", ["Sigmoid", "Softplus"])
def test_slopes_far_below_zero_keep_their_digits(operator):
    x = np.float32([-14, -16, -20, -40])
    derived = ad.grad(parse(f"f (float[4] x) => (float[4] y) {{ y = {operator}(x) }}"))
    np.testing.assert_allclose(run(derived, x=x, y_grad=np.ones_like(x))["x_grad"], np.exp(x), rtol=1e-4)


def test_zero_vector_stays_zero_under_lp_normalization():
    model = parse("f (float[2] x) => (float[2] y) { y = LpNormalization(x) }")
    assert run(ad.grad(model), x=np.zeros(2, "f"), y_grad=np.ones(2, "f"))["x_grad"].tolist() == [0, 0]


def test_a_singular_matrix_gets_its_cofactors():
    model = parse("f (float[2,2] x) => (float y) { y = Det(x) }")
    np.testing.assert_allclose(run(ad.grad(model), x=np.float32([[1, 2], [2, 4]]))["x_grad"], [[4, -2], [-2, 1]])


def test_the_last_of_repeated_updates_takes_the_gradient():
    model = parse("f (float[2] x, float[2] u) => (float[2] y) { y = ScatterElements(x, i, u) }", i=[1, 1])
    results = run(ad.grad(model), x=random(2), u=random(2), y_grad=np.float32([3, 5]))
    assert (results["x_grad"].tolist(), results["u_grad"].tolist()) == ([3, 0], [0, 5])


def test_the_first_of_equal_elements_takes_the_gradient_of_unique():
    model = parse("f (float[3] x) => (float[N] y) { y = Unique(x) }")
    assert run(ad.grad(model), x=np.float32([2, 1, 2]), y_grad=np.float32([3, 5]))["x_grad"].tolist() == [5, 3, 0]


def test_attention_takes_the_lowest_float_for_a_mask_as_onnxruntime_does():
    text = "f (float[1,1,2,2] x) => (float[1,1,2,2] y) { y = Attention<q_num_heads = 1, kv_num_heads = 1>(x, x, x, m) }"
    model, x = parse(text, opset=23, m=np.float32([[1, 1], [0, 1]]) * np.finfo("f").min), random(1, 1, 2, 2)
    results = run(ad.grad(model, wrt=["x"]), x=x, y_grad=np.ones_like(x))
    np.testing.assert_allclose(results["y"], run(model, x=x)["y"], rtol=1e-6)
    np.testing.assert_allclose(results["x_grad"], [[[[1, 1], [0, 0]]]], atol=1e-6)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("ratio", ["ratio", '""'])
def test_dropout_uses_the_mask_that_it_drew(training, ratio):
    text = f"f (float[400] x, float ratio, bool on) => (float[400] y) {{ y = Dropout(x, {ratio}, on) }}"
    ones = np.ones(400, "f")
    results = run(ad.grad(parse(text), wrt=["x"]), x=ones, ratio=np.float32(0.75), on=training, y_grad=ones)
    np.testing.assert_array_equal(results["x_grad"], results["y"])
    assert set(results["y"]) == ({1} if not training else {0, 4} if ratio == "ratio" else {0, 2})


def test_a_float16_mean_loss_counts_past_the_largest_float16():
    text = "f (float16[N,2] x, int64[N] labels) => (float16 y) { y = NegativeLogLikelihoodLoss(x, labels) }"
    rows = 2**17
    results = run(ad.grad(parse(text)), x=np.full((rows, 2), -3, np.float16), labels=np.zeros(rows, np.int64))
    assert (results["y"], results["x_grad"][-1].tolist()) == (3, [-1 / rows, 0])


def test_a_dilated_same_pool_follows_onnxruntime():
    pool = 'AveragePool<kernel_shape = [2], strides = [3], dilations = [2], auto_pad = "SAME_LOWER", ceil_mode = 1>'
    model, x = parse(f"f (float[1,1,6] x) => (float[1,1,N] y) {{ y = {pool}(x) }}"), np.float32([[[1, 2, 3, 4, 5, 6]]])
    results = run(ad.grad(model), x=x, y_grad=np.ones((1, 1, 2), "f"))
    assert (results["y"].tolist(), results["x_grad"].tolist()) == ([[[2, 4]]], [[[0.5, 0, 0.5, 1, 0, 0]]])


def test_a_bit_cast_is_refused():
    model = parse("f (float[2] x) => (float[2] y) { i = BitCast<to = 6>(x) z = BitCast<to = 1>(i) y = Add(x, z) }", 26)
    with pytest.raises(ad.AutodiffError, match="reads the bits"):
        ad.grad(model)


@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ("1, 8, 4", "Col2Im<dilations = [1, 2, 1]>(x, image, block)"),
        ("2, 4, 2", "DFT<inverse = 1, onesided = 1>(x, five)"),
    ],
)
def test_what_onnxruntime_computes_wrongly_is_refused(shape, node):
    model = parse(f"f (float[{shape}] x) => (y) {{ y = {node} }}", image=[3, 4, 2], block=[2, 2, 2], five=5)
    with pytest.raises(ad.NotDifferentiableError, match="onnxruntime computes"):
        ad.grad(model)


def test_a_resize_whose_size_depends_on_the_rounding():
    text = 'f (float[2, 1, 5] x) => (float[?, ?, ?] y) { y = Resize<mode = "linear">(x, "", scales) }'
    model, x = parse(text, scales=np.float32([1, 1, 1.4])), random(2, 1, 5)
    results = run(ad.grad(model, loss="sum"), x=x)
    assert results["y"].shape == (2, 1, 7) and results["x_grad"].sum() == pytest.approx(14)
