"""`Trainer` cuts the update out of a step and runs it in place, compiled or not. The plain graph is the reference."""

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.backends import state as states
from onnx_autodiff.backends.native import compiler
from tests.runtime.tailored import on_x86
from tests.support.models import parse, random, session
from tests.training.loop import Steps

NETWORK = """g (float[n, 6] x) => (float[n, 3] y, float[n, 3] unread) {
    h = MatMul(x, w)  a = BatchNormalization(h, scale, bias, mean, variance)  t = Tanh(a)  z = MatMul(t, v)
    y = Mul(z, gain)  unread = MatMul(h, v) }"""
WEIGHTS = {"w": random(6, 37), "v": random(37, 3) / 6, "gain": np.float32([0.7]), "mean": random(37)}
WEIGHTS |= {"scale": random(37, seed=1), "bias": random(37, seed=2), "variance": np.ones(37, np.float32)}
OPTIMIZERS = ("sgd", "adam", "adamw", "adamax", "lamb", "adagrad", "rmsprop", "adadelta")
SETTINGS = [
    *({"optimizer": name, "weight_decay": 0.1, **more} for name in OPTIMIZERS for more in ({}, {"accumulate": 2})),
    {"optimizer": "sgd", "momentum": 0.9, "dampening": 0.1, "maximize": True, "clip_norm": 0.1},
    {"optimizer": "adam", "amsgrad": True, "accumulate": 2, "clip_norm": 0.1},
    {"optimizer": "rmsprop", "centered": True, "momentum": 0.5, "rate_scale": {"w": 0.1}},
    {"optimizer": "adamw", "split": True, "clip_norm": 0.1},
    *({"optimizer": name, "target": target} for name in ("adadelta", "lamb") for target in ("webgpu", "openvino")),
    {"optimizer": "adadelta", "target": "popart", "dim": {"n": 8}, "accumulate": 2},
    {"optimizer": "adamw", "opset": 11},
]


def batches(dtype):
    """The third is skipped."""
    for seed in range(7):
        yield {"x": random(8, 6, seed=seed).astype(dtype), "target": random(8, 3, seed=seed).astype(dtype)} | (
            {"x": np.full((8, 6), np.finfo(dtype).max)} if seed == 2 else {}
        )


def assert_follows_the_graph(source, settings, kind, dtype=np.float32):
    step = ad.grad(source, loss="y=mse", **settings)
    whole = ad.grad(source, loss="y=mse", **settings | {"split": False})
    state, plain = ad.initial_state(whole, source=source), session(whole)
    given = {name: array.copy() for name, array in state.items()}
    trainer, wanted = ad.Trainer(step, given, threads=3), state
    for batch in batches(dtype):
        feeds = {**wanted, **batch, "learning_rate": np.array(0.01, np.float32)}
        loss, *following = plain.run(["loss", *(f"{name}_next" for name in state)], feeds)
        np.testing.assert_allclose(trainer.step(batch, 0.01), loss, rtol=1e-5)
        wanted = dict(zip(state, following))
    assert ("update" in trainer._stepper.state.compiled) == (kind != "graph")
    assert not np.array_equal(wanted["w"], state["w"])
    for name, array in trainer.state.items():
        assert np.linalg.norm(array - wanted[name]) <= 1e-4 * np.linalg.norm(wanted[name] - state[name]), name
        np.testing.assert_array_equal(given[name], state[name])


@pytest.fixture(params=["compiled", "compiled in parts", "graph"])
def kind(request, monkeypatch):
    monkeypatch.setattr(states, "_FEWEST_COMPILED", np.inf if request.param == "graph" else 0)
    if "parts" in request.param:
        monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-DELEMENTS_FOR_A_THREAD=1"))
    return request.param


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: " ".join(map(str, settings.items())))
def test_each_optimizer(settings, kind):
    assert_follows_the_graph(parse(NETWORK, **WEIGHTS), settings, kind)


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_types(name, dtype, kind):
    text = f"g ({name}[n, 6] x) => ({name}[n, 3] y) {{ y = MatMul(x, w) }}"
    source = parse(text, w=(random(6, 3) / 8).astype(dtype))
    assert_follows_the_graph(source, {"optimizer": "adamw"}, kind, dtype)


@on_x86
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("eps", "is_flushed"), [(None, True), (0, False)])
def test_idle_averages_reach_zero_unless_they_alone_are_the_divisor(eps, is_flushed, split):
    source = parse("g (float[n, 99] x) => (float[n, 999] y) { y = MatMul(x, w) }", w=(w := random(99, 999)))
    settings = {"loss": "mse", "optimizer": "adam", "betas": (0.6, 0.6), "eps": eps}
    state = ad.initial_state(ad.grad(source, **settings), source)
    trainer = ad.Trainer(ad.grad(source, split=split, **settings), state, threads=2)
    for x in (random(4, 99), *np.zeros((300, 4, 99), np.float32)):
        trainer.step({"x": x, "target": random(4, 999)}, 1e-3)
    assert trainer.state["w.exp_avg"].any() == trainer.state["w.exp_avg_sq"].any() == (not is_flushed)
    assert 0 < np.abs(trainer.state["w"] - w).max() < 0.1
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # The caller's thread keeps its denormals.


def test_the_graph_runs_if_compiling_fails(monkeypatch):
    source = parse("g (float[n, 99] x) => (float[n, 99] y) { y = MatMul(x, w) }", w=random(99, 99))
    step, data = ad.grad(source, loss="mse", optimizer="sgd"), {"x": random(8, 99), "target": random(8, 99, seed=1)}
    fast = ad.fit(step, data, state=ad.initial_state(step, source=source))
    monkeypatch.setattr(compiler, "_FLAGS", ("--no-such-flag",))
    plain = ad.fit(step, data, state=ad.initial_state(step, source=source))
    assert "update" in fast.compiled and plain.compiled == []
    np.testing.assert_array_equal(fast.state["w"], plain.state["w"])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lamb"])
def test_a_gradient_whose_size_the_graph_does_not_show(optimizer, kind):
    text = """g (float[n, 6] x) => (float[n, 3] y) <int64[1] zero = {0}> {
        count = Shape<end = 1>(x)  rows = Slice(table, zero, count)  h = Add(x, rows)  y = MatMul(h, w) }"""
    source = parse(text, table=random(20, 6), w=random(6, 3))
    assert_follows_the_graph(source, {"optimizer": optimizer, "wrt": ["table", "w"]}, kind)


def test_a_gradient_whose_rank_depends_on_the_batch(kind):
    text = """g (float[n, 6, 1] x) => (float y) {
        h = Squeeze(x)  p = MatMul(h, w)  s = Add(p, b)  y = ReduceSumSquare<keepdims = 0>(s) }"""
    source = parse(text, w=random(6, 3), b=random(3))
    steps = Steps(source, loss="mean", optimizer="adamw")
    trainer = ad.Trainer(steps.model, steps.state)
    for count in (4, 1, 4):
        assert trainer.step({"x": random(count, 6, 1)}, 0.1) == pytest.approx(
            steps(0.1, x=random(count, 6, 1))["loss"], 1e-5
        )
    np.testing.assert_allclose(trainer.state["b"], steps.state["b"], 1e-5)
    assert ("update" in trainer._stepper.state.compiled) == (kind != "graph")


def test_a_gradient_that_is_another_weight_is_read_before_that_changes(kind):
    text = """g (float[n] x) => (float y) {
        p = Mul(a, b)  s = ReduceSum<keepdims = 0>(p)  t = ReduceSum<keepdims = 0>(x)  y = Add(s, t) }"""
    a, b = random(99), random(99, seed=1)
    source = parse(text, a=a, b=b)
    step = ad.grad(source, loss="sum", optimizer="sgd", wrt=["a", "b"])
    trainer = ad.Trainer(step, ad.initial_state(step, source))
    trainer.step({"x": random(3)}, 0.5)
    np.testing.assert_array_equal([trainer.state["a"], trainer.state["b"]], [a - b / 2, b - a / 2])
