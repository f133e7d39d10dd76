"""Finding the axis of examples. One shuffled batch of all the data must have the loss of the data as it is."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.runtime.problems import cross_entropy
from tests.support.models import parse, random

X, W, LABELS = random(6, 4, 5), random(5, 3), np.array([0, 1, 2, 0])
LAST_STEP = "s = Gather(x, last)  y = MatMul(s, w)"


def first_loss(inputs, output, nodes, data):
    constants = "int64 last = {-1}, int64[2] rows = {24, 5}"
    model = parse(f"g ({inputs}) => (float[{output}] y) <{constants}> {{ {nodes} }}", w=W)
    step = ad.grad(model, loss=["cross-entropy"], optimizer="sgd")
    fitted = ad.fit(step, data, state=ad.initial_state(step, source=model), threads=1)
    return fitted.epochs[0].loss


@pytest.mark.parametrize(("time", "examples"), [("T", "N"), (6, "N"), ("T", 4), (6, 4)])
def test_time_may_come_first(time, examples):
    loss = first_loss(f"float[{time}, {examples}, 5] x", f"{examples}, 3", LAST_STEP, {"x": X, "target": LABELS})
    assert loss == pytest.approx(cross_entropy(X[-1] @ W, LABELS), rel=1e-5)


def test_a_first_state_is_cut_along_the_examples():
    nodes, x = "s = Gather(h, last)  t = Add(s, x)  y = MatMul(t, w)", random(4, 5, seed=1)
    loss = first_loss("float[N, 5] x, float[6, N, 5] h", "N, 3", nodes, {"x": x, "h": X, "target": LABELS})
    assert loss == pytest.approx(cross_entropy((X[-1] + x) @ W, LABELS), rel=1e-5)


def test_a_mask_of_positions_goes_whole():
    nodes, mask, x = (
        "m = MatMul(mask, x)  s = Gather<axis = 1>(m, last)  y = MatMul(s, w)",
        random(6, 6),
        X.swapaxes(0, 1),
    )
    loss = first_loss("float[N, T, 5] x, float[T, T] mask", "N, 3", nodes, {"x": x, "mask": mask, "target": LABELS})
    assert loss == pytest.approx(cross_entropy((mask @ x)[:, -1] @ W, LABELS), rel=1e-5)


def test_inputs_are_not_shuffled_without_their_target():
    labels = np.arange(24) % 3
    loss = first_loss("float[6, 4, 5] x", "24, 3", "s = Reshape(x, rows)  y = MatMul(s, w)", {"x": X, "target": labels})
    assert loss == pytest.approx(cross_entropy(X.reshape(24, 5) @ W, labels), rel=1e-5)
