"""MaxPool's gradient without Indices, where the windows tile the image."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.runtime.tailored import assert_alike
from tests.support.models import parse, random, run


def pool_gradient(channels, kernel, counts, then="Identity", spare=0, **options):
    height, width = np.multiply(kernel, counts) + spare
    text = f"""g (float[n, {channels}, {height}, {width}] x) => (float[n, {channels}, ?, ?] y) {{
        p = MaxPool<kernel_shape = {kernel}, strides = {kernel}>(x)  y = {then}(p) }}"""
    return ad.grad(parse(text, opset=options.get("opset", 17)), wrt="x", **options)


def to_the_first_largest(x, g, kernel):
    gradient = np.zeros_like(x)
    for *plane, row, column in np.ndindex(g.shape):
        window = (*plane, *(slice(at * width, (at + 1) * width) for at, width in zip((row, column), kernel)))
        gradient[window].flat[x[window].argmax()] = g[*plane, row, column]
    return gradient


def uses_indices(model):
    return any(node.op_type == "MaxPool" and len(node.output) > 1 for node in model.graph.node)


@pytest.mark.parametrize("options", [{}, {"opset": 11}, {"checkpoint": "auto"}])
@pytest.mark.parametrize(
    ("channels", "kernel", "counts"),
    [(16, [2, 2], [7, 7]), (3, [3, 1], [2, 19]), (32, [1, 4], [5, 1]), (2, [8, 8], [2, 3])],
)
def test_the_first_of_equals_takes_the_gradient(channels, kernel, counts, options):
    model = pool_gradient(channels, kernel, counts, **options)
    assert not uses_indices(model)
    for examples in (0, 1, 3):
        x, g = np.round(random(examples, channels, *np.multiply(kernel, counts))), random(examples, channels, *counts)
        got = run(model, x=x, y_grad=g)["x_grad"]
        np.testing.assert_array_equal(got, to_the_first_largest(x, g, kernel), strict=True)


@pytest.mark.parametrize(("kernel", "counts"), [([2, 2], [7, 14]), ([3, 2], [1, 19])])
def test_the_compiled_kernels_agree_on_any_number(kernel, counts):
    numbers = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, 3e38])
    images = (np.random.default_rng(0).choice(numbers, (n, 5, *np.multiply(kernel, counts))) for n in (1, 6))
    feeds = ({"x": x, "y_grad": random(len(x), 5, *counts)} for x in images)
    assert_alike(pool_gradient(5, kernel, counts), "windows", *feeds)


def test_an_infinite_gradient_stays_with_the_chosen_element():
    feeds = {"x": np.float32([[[[-1, 0], [-2, -3]]]]), "y_grad": np.ones((1, 1, 1, 1), np.float32)}
    got = run(pool_gradient(1, [2, 2], [1, 1], then="Sqrt"), feeds)["x_grad"]
    assert got.ravel().tolist() == [0, np.inf, 0, 0]


def test_the_written_model_still_keeps_its_examples_apart():
    derived, x = ad.jacobian(pool_gradient(1, [2, 2], [1, 1]), wrt="x", of="y", batched=True), random(3, 1, 2, 2)
    *_, jacobian = run(derived, x=x, y_grad=random(3, 1, 1, 1)).values()
    np.testing.assert_array_equal(jacobian.reshape(3, 4), np.eye(4)[x.reshape(3, 4).argmax(1)])


def test_a_remainder_a_large_image_and_a_large_window_keep_the_indices():
    assert uses_indices(pool_gradient(1, [2, 2], [3, 3], spare=1))
    assert uses_indices(pool_gradient(1, [2, 2], [56, 56]))
    assert uses_indices(pool_gradient(1, [9, 9], [2, 2]))
