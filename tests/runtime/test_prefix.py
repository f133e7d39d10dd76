"""`fit` computes the frozen start of a model once for each example, where that is proven to change nothing."""

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.runtime import prefix
from tests.support.models import parse, random

DATA = {"x": random(21, 4, 6), "target": np.arange(21) % 3}
MIDDLES = {
    "plain": "b = Tanh(a)",
    "time first": "t = Transpose<perm = [1, 0, 2]>(a)  u = MatMul(t, square)  b = Transpose<perm = [1, 0, 2]>(u)",
    "pooled": "m = ReduceMean(x, zero)  n = MatMul(m, square)  b = Sub(a, n)",
    "random": "n = RandomNormalLike(x)  m = MatMul(n, square)  b = Add(a, m)",
}


def fit(middle, batch="batch", **options):
    text = f"""g (float[{batch}, 4, 6] x) => (float[{batch}, 3] y) <int64[1] zero = {{0}}> {{
        a = MatMul(x, frozen)  {MIDDLES[middle]}  c = Flatten(b)  y = MatMul(c, head) }}"""
    source = parse(text, frozen=random(6, 6), square=random(6, 6, seed=1), head=random(24, 3) / 9)
    step = ad.grad(source, loss="cross-entropy", optimizer="adamw", wrt="head")
    return ad.fit(step, DATA, state=ad.initial_state(step, source), **options)


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch whose prefix is computed."""
    sizes, completed = [], prefix.Prefix.completed

    def counting(self, batch):
        sizes.extend([len(batch["x"])] * (not self.axes.keys() <= batch.keys()))
        return completed(self, batch)

    monkeypatch.setattr(prefix.Prefix, "completed", counting)
    return sizes


@pytest.mark.filterwarnings("ignore:the model takes only batches")
@pytest.mark.parametrize(("middle", "batch"), [*((middle, "batch") for middle in MIDDLES), ("plain", 8)])
def test_training_is_as_without_it(middle, batch, computed, monkeypatch):
    options = {"epochs": 4, "batch_size": 8, "learning_rate": 0.01, "validation": DATA if middle != "random" else None}
    kept = fit(middle, batch, **options)
    if batch == "batch":
        assert computed == [8] * (3 if middle == "random" else 6)
    monkeypatch.setattr(prefix, "_SHARE_WORTH_KEEPING", 2)
    plain = fit(middle, batch, **options)
    assert kept.kept.metrics == pytest.approx(plain.kept.metrics, 1e-5)
    np.testing.assert_allclose(kept.state["head"], plain.state["head"], 0, 1e-5)


def test_a_resumed_run_ends_with_the_same_bytes(tmp_path):
    for epochs in (1, 3):
        resumed = fit("time first", epochs=epochs, batch_size=5, output=tmp_path / "out", resume=True)
    assert resumed.state["head"].tobytes() == fit("time first", epochs=3, batch_size=5).state["head"].tobytes()


def test_nothing_is_kept_beyond_the_bound(computed, monkeypatch):
    wanted = fit("plain", epochs=2, batch_size=8).state["head"]
    computed.clear()
    monkeypatch.setattr(prefix, "MOST_BYTES_KEPT", 2000)
    np.testing.assert_allclose(fit("plain", epochs=2, batch_size=8).state["head"], wanted, 0, 1e-6)
    assert computed == [8, 8, 8, 5, 8, 8, 5]
