"""On OpenVINO, its own target's models are right, and the default target's are right or do not load."""

import contextlib
import importlib.util
import re

import ml_dtypes
import numpy as np
import pytest

import onnx_autodiff as ad
from tests.rules.cases import CASES
from tests.rules.test_cases import assert_same, forward, seeds_for, source, static_gradients
from tests.runtime.needs import require
from tests.support.models import EXAMPLES, as_proto, parse, random, run
from tests.support.sampling import sampled
from tests.targets.elsewhere import Elsewhere, Failure
from tests.targets.steps import PROBLEMS

# OpenVINO takes sequences only in a few patterns, and no Loop whose ranks are unknown.
DOES_NOT_LOAD = re.compile("Sequence(?!Map)|Compress.*Resize", re.S)


@pytest.fixture(scope="module")
def openvino():
    require(importlib.util.find_spec("openvino"), "openvino")
    yield (runtime := Elsewhere("openvino"))
    runtime.close()


def assert_close(results, expected):
    """Its Exp and Erf are approximations."""
    for name, want in expected.items():
        scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1e-2)
        assert results[name].shape == want.shape, name
        np.testing.assert_allclose(results[name], want, rtol=0, atol=1e-3 * scale, err_msg=name)


def assert_right_for_both_targets(openvino, model, feeds, **options):
    expected = run(usual := as_proto(ad.grad(model, **options)), feeds)
    assert_close(openvino.run(as_proto(ad.grad(model, target="openvino", **options)), feeds), expected)
    with contextlib.suppress(Failure):
        assert_close(openvino.run(usual, feeds), expected)


@sampled("case", CASES, ids=repr)
def test_the_target_gives_the_same_numbers_on_onnxruntime(case):
    seeds = seeds_for(case)
    of = [name.removesuffix("_grad") for name in seeds]
    derived = ad.grad(source(case, "symbolic"), wrt=list(case.wrt), of=of, target="openvino")
    assert_same(run(derived, case.feeds() | seeds), static_gradients(case))


@pytest.mark.external
@pytest.mark.parametrize("half", [0, 1])
def test_rule_cases_whose_source_is_right(openvino, half, subtests):
    checked = 0
    for case in (case for case in CASES[half::2] if not DOES_NOT_LOAD.search(case.text)):
        model, seeds = source(case, "symbolic"), seeds_for(case)
        try:
            assert_close(openvino.run(model, case.feeds()), forward(case))
        except (Failure, AssertionError):
            continue
        with subtests.test(repr(case)):
            of = [name.removesuffix("_grad") for name in seeds]
            assert_right_for_both_targets(openvino, model, case.feeds() | seeds, wrt=list(case.wrt), of=of)
            checked += 1
    assert checked > 150


@pytest.mark.external
@pytest.mark.parametrize("name", PROBLEMS)
def test_steps(openvino, name):
    problem = PROBLEMS[name]
    _, feeds = problem.step("onnxruntime")
    # Adam's first update is a gradient's sign, which is noise where that is zero.
    feeds |= {name: np.ones_like(x) for name, x in feeds.items() if name.endswith("_sq")}
    assert_right_for_both_targets(openvino, problem.source, feeds, **problem.settings)


@pytest.mark.external
@pytest.mark.parametrize(
    ("node", "weight", "x"),
    [
        ("y = MatMul(x, w)", (16, 16), (3, 16)),
        ("y = Gemm<transB = 1>(x, w)", (16, 16), (3, 16)),
        ("t = Transpose(w)  y = MatMul(x, t)", (16, 16), (2, 3, 16)),
        ("y = Conv<pads = [1, 1, 1, 1], group = 2>(x, w)", (16, 8, 3, 3), (2, 16, 5, 5)),
        ('y = Einsum<equation = "ni,oi->no">(x, w)', (16, 16), (3, 16)),
        ("v = Abs(w)  y = Conv(x, v)", (16, 16, 1, 1), (2, 16, 5, 5)),
        ("i = Constant<value_int = 1>()  v = Gather(w, i)  y = Gemm(x, v)", (3, 16, 16), (3, 16)),
        ("y = ConvTranspose(x, w)", (16, 16, 1, 1), (2, 16, 5, 5)),
    ],
)
def test_the_default_target_keeps_a_square_weight_from_its_transpose(openvino, node, weight, x):
    model = parse(f"g (float{list(x)} x) => (float{list(x)} y) {{ {node} }}", w=random(*weight))
    derived, feeds = ad.grad(model, wrt="x"), {"x": random(*x), "y_grad": random(*x, seed=1)}
    assert_close(openvino.run(derived, feeds), run(derived, feeds))


@pytest.mark.external
@pytest.mark.parametrize("stitch", ["safe-add-fwd-outputs", "recompute-minimal"])
@pytest.mark.parametrize("wrt", ["x", "@weights"])
def test_a_recurrence_with_square_weights(openvino, wrt, stitch):
    layer = "g (float[4, 3, 8] x) => (float[4, 1, 3, 8] y) { y = RNN<hidden_size = 8>(x, w, r) }"
    feeds = {"x": random(4, 3, 8), "y_grad": random(4, 1, 3, 8)}
    model = parse(layer, w=random(1, 8, 8) / 3, r=random(1, 8, 8, seed=1) / 3)
    assert_right_for_both_targets(openvino, model, feeds, wrt=wrt, stitch=stitch)
    loop = """g (float[3, 8] x) => (float[3, 8] y) { y = Loop(trips, on, x) <body = b (int64 i, bool c, float[3, 8] s)
        => (bool d, float[3, 8] t) { d = Identity(c)  p = Gemm(s, w)  t = Tanh(p) }> }"""
    model, feeds = (
        parse(loop, w=random(8, 8) / 3, trips=4, on=True),
        {"x": random(3, 8), "y_grad": random(3, 8, seed=1)},
    )
    assert_right_for_both_targets(openvino, model, feeds, wrt=wrt, stitch=stitch)


@pytest.mark.external
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
@pytest.mark.parametrize(("blocks", "scales"), [("axis = 0", (64,)), ("axis = 1, block_size = 16", (64, 4))])
def test_quantized_weights(openvino, dtype, blocks, scales):
    text = f"""g (float[n, 64] x) => (float[n, 64] y) {{
        w = DequantizeLinear<{blocks}>(levels, scales)  y = Gemm<transB = 1>(x, w) }}"""
    model = parse(text, levels=(random(64, 64) * 2).clip(-7, 7).astype(dtype), scales=np.abs(random(*scales)))
    assert_right_for_both_targets(openvino, model, {"x": random(5, 64), "y_grad": random(5, 64, seed=1)}, wrt="x")


@pytest.mark.external
def test_dropout_draws_the_same_million_masks(openvino):
    model = parse("g (float[n, 1000] x) => (float[n, 1000] y) { h = Mul(x, w)  y = Dropout(h) }", w=random(1000))
    step = ad.grad(model, loss="mean", optimizer="sgd", dropout="on")
    feeds = ad.initial_state(step, model) | {"x": random(1000, 1000), "learning_rate": np.zeros((), np.float32)}
    np.testing.assert_array_equal(openvino.run(step, feeds)["y"] == 0, run(step, feeds)["y"] == 0)


@pytest.mark.external
def test_control_flow(openvino):
    text = """g (float[n] x, int64 trips) => (float[m] y) { y = Loop(trips, on, x) <body = b
        (int64 i, bool c, float[k] s) => (bool d, float[l] t) { d = Identity(c)  u = Sin(s)  late = Less(zero, i)
            v = If(late) <then_branch = p () => (float[k] a) { a = Mul(u, s) }, else_branch = q () => (float[k] e) {
                e = Tanh(u) }>
            t = Concat<axis = 0>(v, s) }> }"""
    feeds = {"x": random(2), "trips": np.array(3), "y_grad": random(16)}
    assert_right_for_both_targets(openvino, parse(text, on=True, zero=0), feeds)
    with pytest.raises(ad.NotDifferentiableError, match="second derivative"):
        ad.hvp(parse(text, on=True, zero=0), target="openvino")
    for name in ("loop", "branch"):
        ad.verify(EXAMPLES / f"{name}.onnx", target="openvino").raise_for_failure()
