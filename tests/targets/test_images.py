"""The fast forms of convolutions must give what the general ones give."""

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.targets.onnxruntime import images
from tests.support.models import op_types, parse, random, run


def conv(weight, image=(9, 11), **attributes):
    return weight, image, attributes


SAME = [1, 1, 1, 1]
LAYERS = {
    images.Pointwise: [conv((5, 6, 1, 1)), conv((3, 2, 1, 1), (1, 4))],
    images.Winograd: [
        conv((48, 50, 3, 3), pads=SAME),
        conv((48, 48, 3, 3), (12, 12), pads=SAME),
        conv((48, 48, 3, 3), (7, 7), pads=SAME),
        conv((48, 48, 3, 3), (6, 13)),
        conv((48, 48, 3, 3), (10, 9), pads=[2, 0, 1, 3]),
    ],
    images.Depthwise: [
        conv((5, 1, 3, 3), group=5, pads=SAME),
        conv((5, 1, 3, 3), (8, 8), group=5, pads=SAME, strides=[2, 2]),
        conv((5, 1, 3, 3), (8, 7), group=5, pads=[0, 0, 1, 1], strides=[2, 2]),
        conv((4, 1, 5, 2), (12, 9), group=4, pads=[2, 0, 3, 4], strides=[3, 1], dilations=[1, 2]),
        conv((4, 1, 1, 3), (8, 9), group=4, strides=[2, 4]),
        conv((3, 1, 3, 3), (5, 40), group=3, pads=SAME),
        conv((3, 1, 2, 3), (5, 41), group=3, pads=[0, 3, 1, 0], dilations=[1, 2]),
        conv((3, 1, 3, 3), (5, 40), group=3, pads=[3, 0, 0, 3]),
        conv((3, 1, 3, 3), (4, 70), group=3, pads=SAME, strides=[2, 1]),
        conv((3, 1, 3, 3), (4, 56), group=3, pads=SAME, strides=[2, 2]),
        conv((3, 1, 3, 3), (4, 56), group=3, pads=[0, 0, 1, 1], strides=[2, 2]),
        conv((2, 1, 5, 7), (6, 54), group=2, pads=[2, 4, 2, 0], strides=[3, 3]),
        conv((2, 1, 2, 2), (4, 48), group=2, pads=[0, 5, 0, 6]),
        conv((4, 1, 7, 7), (3, 3), group=4, pads=[3, 3, 3, 3]),
    ],
    images.FewChannels: [
        conv((6, 3, 7, 5), (12, 13), pads=[3, 2, 3, 2], strides=[2, 2]),
        conv((6, 1, 2, 3), strides=[3, 2], dilations=[2, 1]),
    ],
    images.Patches: [
        conv((6, 5, 3, 3), pads=SAME, strides=[2, 2]),
        conv((6, 5, 3, 2), pads=[2, 0, 1, 1], dilations=[2, 1]),
        conv((40, 5, 3, 3), (4, 5), strides=[2, 1]),
        conv((6, 5, 1, 1), strides=[2, 2]),
        conv((6, 5, 1, 1), (2, 2), strides=[2, 2], pads=[0, 0, 1, 1]),
        conv((6, 5, 2, 3), pads=[0, 2, 1, 0], dilations=[2, 3]),
    ],
}
EACH_LAYER = [(form, *layer) for form, layers in LAYERS.items() for layer in layers]


def both_ways(model, feeds, monkeypatch):
    """The outputs and the operators, with the fast forms and without."""
    seed = random(*run(model, feeds)["y"].shape, seed=3)
    for forms in (images.FORMS, []):
        monkeypatch.setattr(images, "FORMS", forms)
        derived = ad.grad(model, wrt=["@inputs", "@weights"], weights="inputs")
        onnx.checker.check_model(derived, full_check=True)
        yield run(derived, feeds | ad.initial_state(derived, model), y_grad=seed), op_types(derived)


def assert_close(actual, expected):
    for name, want in expected.items():
        np.testing.assert_allclose(
            actual[name], want, rtol=0, atol=1e-5 * abs(want).max(initial=0), strict=True, err_msg=name
        )


@pytest.mark.parametrize(("form", "weight", "image", "attributes"), EACH_LAYER, ids=str)
@pytest.mark.parametrize("batch", ["N", 2])
def test_each_form(form, weight, image, attributes, batch, monkeypatch):
    channels, settings = weight[1] * attributes.get("group", 1), ", ".join(f"{k} = {v}" for k, v in attributes.items())
    model = parse(
        f"""g (float[{batch}, {channels}, {image[0]}, {image[1]}] x) => (float[?, ?, ?, ?] y) {{
            y = Conv<kernel_shape = {list(weight[2:])}{settings and ", "}{settings}>(x, w, b) }}""",
        w=random(*weight),
        b=random(weight[0]),
    )
    monkeypatch.setattr(images, "FORMS", [form])
    (fast, used), (general, usual) = both_ways(model, {"x": random(2, channels, *image)}, monkeypatch)
    assert used != usual
    assert_close(fast, general)


@pytest.mark.parametrize("seed", range(40))
def test_random_windows(seed, monkeypatch):
    """The layer before leaves the channels last, so that every form gets its turn."""
    draw, kind = np.random.default_rng(seed).integers, seed % 4
    kernel = [[1, 1], [3, 3], draw(1, 5, 2), draw(1, 5, 2)][kind]
    strides, dilations = (np.ones(2, int) if kind == 1 else draw(1, 4, 2) for _ in range(2))
    pads, group = draw(0, 2 + kind, 4) * draw(0, 2, 4), 48 if kind == 2 else 1
    image = np.maximum(draw(1, 12, 2), np.subtract(kernel, 1) * dilations + 1)
    operator = "ConvTranspose" if seed % 5 == 0 and not pads.any() else "Conv"
    model = parse(
        f"""g (float[N, 48, {image[0]}, {image[1]}] x) => (float[?, ?, ?, ?] y) {{ h = Conv<pads = [1, 1, 1, 1]>(x, v)
            y = {operator}<strides = {strides.tolist()}, dilations = {dilations.tolist()}, pads = {pads.tolist()},
                           group = {group}>(h, w) }}""",
        v=random(48, 48, 3, 3, seed=1),
        w=random(48, 48 // group, *kernel),
    )
    (fast, _), (general, _) = both_ways(model, {"x": random(2, 48, *image)}, monkeypatch)
    assert_close(fast, general)


NETWORK = parse(
    """g (float[N, 3, 24, 24] x) => (float[N, 8, 6, 6] y) <float low = {-1}, float high = {2}> {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem, bias)  b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, first, bias)  d = Relu(c)
        e = Conv<pads = [1, 1, 1, 1]>(d, second)  scaled = Mul(e, gain)  f = Add(scaled, b)
        h = Conv(f, mixing)  i = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(h, strided)  j = Clip(i, low, high)
        k = Conv<pads = [1, 1, 1, 1], group = 8>(j, depthwise, last)  l = HardSwish(k)  y = Conv(l, narrow, last) }""",
    stem=random(48, 3, 3, 3) / 5,
    bias=random(48),
    first=random(48, 48, 3, 3) / 20,
    second=random(48, 48, 3, 3, seed=1) / 20,
    gain=random(48, 1, 1),
    mixing=random(16, 48, 1, 1) / 7,
    strided=random(8, 16, 3, 3) / 12,
    depthwise=random(8, 1, 3, 3) / 3,
    last=random(8),
    narrow=random(8, 8, 1, 1),
)


@pytest.mark.parametrize("batch", [1, 3])
def test_layers_in_a_row(batch, monkeypatch):
    (fast, _), (general, _) = both_ways(NETWORK, {"x": random(batch, 3, 24, 24)}, monkeypatch)
    assert_close(fast, general)


def test_a_mask_is_made_early_only_if_that_frees_its_floats():
    """The next layer's gradient keeps the result of each Relu, but not the input of the Clip."""
    operators = op_types(ad.grad(NETWORK, weights="inputs"))
    end = operators.index("HardSwish")
    assert operators.count("Clip") == 1 and "Equal" in operators[operators.index("Clip") :][:2]
    assert "Greater" not in operators[:end] and "Greater" in operators[end:]


@pytest.mark.parametrize(("image", "kernel"), [(2**31, 3), (9, 2**40)])
def test_a_declared_size_asks_for_no_memory(image, kernel):
    model = parse(
        f"g (float[1, 1, {image}, 9] x, float[1, 1, {kernel}, 3] w) => (y) {{ y = Conv<kernel_shape = [3, 3]>(x, w) }}"
    )
    assert ad.grad(model).ByteSize() < 10_000


def test_verify_sees_through_the_layouts():
    ad.verify(NETWORK, weights="inputs").raise_for_failure()


def test_constant_weights_keep_their_convolutions():
    assert op_types(ad.grad(NETWORK, wrt="narrow", weights="inputs")).count("Conv") == 6
