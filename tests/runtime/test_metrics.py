"""What `fit` measures, which epoch it keeps, and the head that it can fit first."""

import numpy as np
import pytest
from sklearn import linear_model, metrics

import onnx_autodiff as ad
from tests.support.command import assert_refuses, succeeds
from tests.support.models import parse, random, run, write
from tests.tuning.models import mlp

X, VALUES = random(23, 2), random(23, 3, seed=1)
LABELS = np.where(np.arange(23) % 7, VALUES.argmax(1), -100)


def measured(model, loss, data, **options):
    step = ad.grad(model, loss=loss, optimizer="sgd")
    return ad.fit(step, data, state=ad.initial_state(step, model), validation=data, learning_rate=0, **options).before


@pytest.mark.filterwarnings("ignore:the model takes only batches")
@pytest.mark.parametrize(("batch", "ending"), [("N", "Identity"), (5, "Softmax")])
def test_classes(batch, ending):
    got = measured(mlp(3, batch, ending), "cross-entropy", {"x": X, "target": LABELS}, batch_size=5)
    pair = LABELS[LABELS >= 0], run(mlp(), x=X)["y"].argmax(1)[LABELS >= 0]
    assert got["accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert got["f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))


@pytest.mark.parametrize("ending", ["Identity", "Sigmoid"])
def test_several_labels(ending):
    got = measured(mlp(ending=ending), "bce", {"x": X, "target": VALUES > 0}, batch_size=5)
    pair = VALUES > 0, run(mlp(), x=X)["y"] > 0
    assert got["accuracy"] == pytest.approx(1 - metrics.hamming_loss(*pair))
    assert got["f1"] == pytest.approx(metrics.f1_score(*pair, average="micro"))


def test_errors_leave_out_the_padding():
    model = parse(
        "g (float[N, T] x, int64[N, T] attention_mask) => (float[N, T] y) { y = Mul(x, w) }", w=np.float32([2.5])
    )
    mask = np.arange(3) <= np.arange(23)[:, None] % 3
    data = {"x": VALUES, "attention_mask": mask, "target": np.where(mask, 1, np.nan)}
    step = ad.grad(model, loss="mse", optimizer="sgd", wrt="w")
    got = ad.fit(step, data, state=ad.initial_state(step, model), validation=data).before
    assert got["mean_error"] == pytest.approx(np.abs(2.5 * VALUES - 1)[mask].mean())


def test_perplexity():
    model = parse("g (int64[N, T] ids) => (float[N, T, 3] y) { y = Gather(table, ids) }", table=random(3, 3))
    ids = np.random.default_rng(0).integers(3, size=(9, 4))
    chances = np.exp(random(3, 3)) / np.exp(random(3, 3)).sum(1, keepdims=True)
    got = measured(model, "causal-lm*3", {"ids": ids, "target": ids}, batch_size=4)
    assert got["perplexity"] == pytest.approx(
        np.prod(chances[ids[:, :-1], ids[:, 1:]].astype(float)) ** (-1 / 27), 1e-5
    )


def test_recall_searches_all_batches():
    rows = np.repeat(random(30, 2), 2, 0) + random(60, 2, seed=1) / 4
    vectors = run(mlp(), x=rows)["y"]
    scores = metrics.pairwise.cosine_similarity(vectors[::2], vectors[1::2])
    got = measured(mlp(), "contrastive", {"x": rows, "target": np.arange(30)}, batch_size=4)
    for k in (1, 10):
        assert got[f"recall_at_{k}"] == pytest.approx(metrics.top_k_accuracy_score(np.arange(30), scores, k=k))


@pytest.fixture
def overfitting(tmp_path):
    """The validation targets lie halfway to the training ones, so its loss falls and then rises."""
    source, step = write(mlp(), tmp_path / "m.onnx"), tmp_path / "step.onnx"
    succeeds("grad", source, "--loss=mse", "--optimizer=adam", "-o", step)
    for name, shift in (("train", 2), ("test", 1)):
        np.savez(tmp_path / name, x=X, target=run(mlp(), x=X)["y"] + shift)
    return [
        "fit",
        step,
        "--data",
        tmp_path / "train.npz",
        "--validation",
        tmp_path / "test.npz",
        "--batch-size=8",
        "--learning-rate=0.01",
    ]


def test_the_best_epoch_is_kept_and_the_run_stops(overfitting, tmp_path):
    best, short = tmp_path / "best.safetensors", tmp_path / "short.safetensors"
    report = succeeds(*overfitting, "--epochs=50", "--patience=2", "-o", best, "--json").json
    losses = [epoch["validation_loss"] for epoch in report["epochs"]]
    assert 1 < report["kept"] == np.argmin(losses) + 1 == len(losses) - 2
    assert report["before"]["mean_error"] == pytest.approx(1)
    succeeds(*overfitting, f"--epochs={report['kept']}", "-o", short)
    np.testing.assert_array_equal(*(run(ad.export(mlp(), state), x=X)["y"] for state in (best, short)))


def test_a_run_that_has_passed_its_best_resumes_to_the_same_bytes(overfitting, tmp_path):
    whole, parts = tmp_path / "whole.safetensors", tmp_path / "parts.safetensors"
    assert succeeds(*overfitting, "--epochs=14", "--metric=mean_error", "-o", whole, "--json").json["kept"] < 11
    for epochs in (2, 11, 14):
        succeeds(*overfitting, f"--epochs={epochs}", "--metric=mean_error", "--resume", "-o", parts)
    assert whole.read_bytes() == parts.read_bytes()
    assert_refuses(tmp_path, "--metric was mean_error", *overfitting, "--epochs=15", "--resume", "-o", parts)


def test_a_worse_model_is_called_so(overfitting, tmp_path):
    assert (
        "made the model worse" in succeeds(*overfitting, "--learning-rate=1", "--metric=loss", "-o", tmp_path / "s").err
    )


def test_refusals(overfitting, tmp_path):
    output = ["-o", tmp_path / "s"]
    assert_refuses(tmp_path, "Choose from loss, mean_error", *overfitting, "--metric=accuracy", *output)
    assert_refuses(tmp_path, "Give --validation", *overfitting[:4], "--patience=2", *output)
    assert_refuses(tmp_path, "needs a step model with --head", *overfitting, "--probe", *output)


def test_the_probe_is_ridge_regression_with_its_best_penalty():
    x, target = random(80, 2), np.sin(random(80, 2)) * 50 + 200 + random(80, 2, seed=1) * 9
    step = ad.grad(mlp(), head=2, loss="mse", optimizer="sgd")
    state = ad.fit(
        step, {"x": x, "target": target}, state=ad.initial_state(step, mlp()), probe=True, learning_rate=0
    ).state
    features = np.tanh(x @ random(2, 12) + random(12)).astype(float)
    penalties = np.geomspace(1e-5, 1, 21) * features.var(0).sum() * 80
    ridge = linear_model.RidgeCV(penalties.clip(1e-5 * np.sum(features**2))).fit(features, target)
    np.testing.assert_allclose(run(ad.export(mlp(), state), x=x)["logits"], ridge.predict(features), rtol=1e-4)
