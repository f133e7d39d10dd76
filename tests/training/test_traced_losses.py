"""A loss that is a Python function, and targets that a teacher gives."""

from typing import Annotated

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff import op
from tests.support.command import assert_refuses, succeeds
from tests.support.models import input_names, parse, random, run, write

W, V, X = random(4, 40), random(40, 40) / 6, random(5, 4)
HIDDEN = np.tanh(X @ W)


def model(v=V):
    text = """g (float[N, 4] x) => (float[N, 40] y, float[N, 40] other) {
        a = MatMul(x, w)  "/body/Tanh:0" = Tanh(a)  y = MatMul("/body/Tanh:0", v)  other = Neg(a) }"""
    return parse(text, w=W, v=v)


def mixed(y, other, x, body_Tanh_0, w, target, share=0.5):
    error = y - target
    return op.ReduceMean(error * error + share * other * body_Tanh_0) + op.ReduceSum(x) * op.ReduceSum(w * w)


def test_parameters_are_outputs_inputs_inner_values_weights_or_new():
    derived, target = ad.grad(model(), loss=mixed), random(5, 40)
    assert input_names(derived) == ["x", "target"]
    wanted = np.mean((HIDDEN @ V - target) ** 2 - 0.5 * (X @ W) * HIDDEN) + X.sum() * (W * W).sum()
    assert run(derived, x=X, target=target)["loss"] == pytest.approx(wanted, 1e-5)
    ad.verify(model(), derived).raise_for_failure()


def test_a_new_input_that_indexes_holds_labels():
    def likelihood(y, labels):
        return -op.GatherElements(op.LogSoftmax(y), op.Unsqueeze(labels, [1]), axis=1)

    feeds = {"x": X, "labels": np.arange(5), "target": np.arange(5)}
    own, built_in = (ad.grad(model(), loss=loss) for loss in (likelihood, "y=cross-entropy"))
    results = [run(derived, {name: feeds[name] for name in input_names(derived)}) for derived in (own, built_in)]
    np.testing.assert_allclose(results[0]["w_grad"], results[1]["w_grad"], rtol=1e-5, atol=1e-7)


def test_annotations_name_a_value_or_a_type():
    def weighted(h: Annotated[ad.Tensor, "/body/Tanh:0"], importance: Annotated[ad.Tensor, "float32[N]"]):
        return op.ReduceSum(h, [1], keepdims=0) * importance

    importance = random(5)
    got = run(ad.grad(model(), loss=weighted), x=X, importance=importance)["loss"]
    assert got == pytest.approx(np.mean(HIDDEN.sum(1) * importance), 1e-5)


def test_the_written_model_needs_the_file_no_more(tmp_path):
    source, file, step = write(model(), tmp_path / "m.onnx"), tmp_path / "own.py", tmp_path / "step.onnx"
    file.write_text("import onnx_autodiff as ad\ndef distance(y, target):\n    return ad.op.Abs(y - target)\n")
    succeeds("grad", source, "--loss", f"{file}:distance*2", "--optimizer=adam", "-o", step)
    file.unlink()
    succeeds("verify", source, step)
    assert str(tmp_path).encode() not in step.read_bytes()
    first, *_, last = ad.fit(step, {"x": X, "target": np.zeros((5, 40))}, epochs=20, learning_rate=0.01).epochs
    assert first.loss == pytest.approx(2 * np.abs(HIDDEN @ V).mean(), 1e-5)
    assert last.loss < first.loss / 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(prediction, target): return prediction", "such as 'y', 'other'"),
        ("def f(y):\n    return y.sum()", "fails at line 2 with AttributeError"),
        ("def f(y): return 1.0", "must return one Tensor"),
        ("def f(y): return y if y > 0 else -y", "has no value while the graph is built"),
        ("def g(y): return y", "defines no function 'f'"),
        ("import nowhere", "ModuleNotFoundError"),
    ],
)
def test_a_fault_in_the_function_is_the_users(code, message, tmp_path):
    (tmp_path / "own.py").write_text(code)
    assert_refuses(tmp_path, message, "grad", write(model(), tmp_path / "m.onnx"), "--loss", f"{tmp_path}/own.py:f")


@pytest.mark.parametrize("kind", ["mse", "kl", "bce", "cosine", "cross-entropy"])
def test_a_student_learns_from_its_teacher(kind, tmp_path):
    teacher = write(model(random(40, 40, seed=1) / 6), tmp_path / "teacher.onnx")
    step = ad.grad(model(), loss=f"y={kind}", teacher=teacher, optimizer="adam", wrt="v")
    onnx.checker.check_model(step, full_check=True)
    ad.verify(model(), step).raise_for_failure()
    fitted = ad.fit(step, {"x": X}, state=ad.initial_state(step, model()), epochs=60, learning_rate=0.02)
    learnt, before, wanted = (run(m, x=X)["y"].ravel() for m in (ad.export(model(), fitted.state), model(), teacher))
    assert np.corrcoef(learnt, wanted)[0, 1] > 0.9 > 0.3 > np.corrcoef(before, wanted)[0, 1]


def test_a_teacher_of_another_shape_is_refused():
    teacher = parse("g (float[N, 4] input) => (float[N, 4] scores) { scores = Neg(input) }")
    with pytest.raises(ad.UsageError, match="no float output is shaped like 'y'"):
        ad.grad(model(), loss="y=mse", teacher=teacher)
    assert input_names(ad.grad(model(), head=4, teacher=teacher)) == ["x"]
