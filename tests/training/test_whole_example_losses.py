"""CTC, contrastive and Dice, which take each example as a whole: their edges, and how `fit` cuts their data."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

import onnx_autodiff as ad
from tests.support.models import parse, random, run

FRAMES = ir.from_proto(
    parse("g (float[N, T, 3] x) => (float[N, T, 3] y) { y = MatMul(x, w) }", w=np.eye(3, dtype=np.float32))
)
VECTORS = ir.from_proto(
    parse("g (float[N, 3] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=np.eye(3, dtype=np.float32))
)


@pytest.mark.parametrize("transcript", [[], [1], [1, 1], [2, 1, 2]])
def test_ctc_adds_up_every_alignment(transcript):
    x = random(1, 5, 3)
    chances = np.exp(x[0, :4]) / np.exp(x[0, :4]).sum(1, keepdims=True)
    paths = itertools.product(range(3), repeat=4)
    fitting = [path for path in paths if [label for label, _ in itertools.groupby(path) if label] == transcript]
    got = run(ad.grad(FRAMES, loss="ctc", reduction="sum"), x=x, target=[[*transcript, -100]], input_lengths=[4])
    assert got["loss"] == pytest.approx(-np.log(sum(chances[range(4), path].prod() for path in fitting)), 1e-5)


@pytest.mark.parametrize(("transcript", "message"), [([1, 1], "needs 3"), ([1, 0], "the blank"), ([-100, 1], "a gap")])
def test_a_transcript_that_cannot_be_read_has_no_finite_loss(transcript, message):
    data = {"x": random(1, 2, 3), "target": np.array([transcript]), "input_lengths": np.array([2])}
    assert run(ad.grad(FRAMES, loss="ctc"), data)["loss"] == np.inf
    with pytest.raises(ad.UsageError, match=message):
        ad.fit(ad.grad(FRAMES, loss="ctc", optimizer="sgd"), data)


def test_ctc_learns_to_read():
    labels = np.random.default_rng(0).integers(1, 3, (40, 2))
    x = np.eye(3, dtype=np.float32)[np.stack([labels[:, 0], 0 * labels[:, 0], labels[:, 1]], 1)][..., ::-1]
    data = {"x": x, "target": labels, "input_lengths": np.full(40, 3)}
    fitted = ad.fit(ad.grad(FRAMES, loss="ctc", optimizer="adam"), data, epochs=12, batch_size=8, learning_rate=0.2)
    assert fitted.epochs[-1].loss < 0.1 * fitted.epochs[0].loss


def test_examples_of_one_group_are_no_negatives_for_each_other():
    derived, x = ad.grad(VECTORS, loss="contrastive"), random(4, 3)
    assert run(derived, x=x, target=[5, 5])["loss"] == 0 < run(derived, x=x, target=[5, 6])["loss"]


def test_fit_keeps_the_rows_of_an_example_together():
    x = np.repeat(random(12, 3), 2, axis=0)  # Each positive is its anchor, so a split pair would cost much.
    step, data = (
        ad.grad(VECTORS, loss="contrastive", temperature=1e-4, optimizer="sgd"),
        {"x": x, "target": np.arange(12)},
    )
    fitted = ad.fit(step, data, batch_size=4, learning_rate=0, validation=data)
    assert (fitted.epochs[0].steps, fitted.before["recall_at_1"]) == (3, 1)
    assert fitted.epochs[0].loss < 1e-3


@pytest.mark.parametrize("kind", ["focal", "dice"])
def test_one_channel_makes_the_loss_binary(kind):
    model = parse("g (float[N, 2, H, W] x) => (float[N, 1, H, W] y) { y = Conv(x, w) }", w=random(1, 2, 1, 1))
    feeds = {"x": random(2, 2, 3, 3), "target": (random(2, 1, 3, 3) > 0).astype(np.float32)}
    assert run(ad.grad(model, loss=kind), feeds)["loss"] == run(ad.grad(model, loss=f"binary-{kind}"), feeds)["loss"]


@pytest.mark.parametrize("kind", ["ctc", "contrastive", "dice", "binary-dice", "focal"])
def test_padding_is_verified(kind):
    text = "g (float[N, T, 3] x, int64[N, T] attention_mask) => (float[N, T, 3] y) { y = MatMul(x, w) }"
    ad.verify(parse(text, w=random(3, 3)), loss=kind, optimizer="sgd").raise_for_failure()


@pytest.mark.parametrize("kind", ["cross-entropy", "focal", "dice", "bce", "binary-focal"])
def test_class_weights_are_verified(kind):
    ad.verify(FRAMES, loss=kind, class_weights="0.5,2,1").raise_for_failure()


def test_batches_count_by_their_classes_weights():
    data = {"x": random(9, 3), "target": np.array([0, 0, 0, 1, 1, 2, 0, 0, 1])}
    trainer = ad.Trainer(ad.grad(VECTORS, loss="cross-entropy", class_weights=[0.1, 2, 5], optimizer="sgd"))
    assert trainer.evaluate(data, batch_size=2) == pytest.approx(trainer.evaluate(data, batch_size=9), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "ctc"}, "examples, frames and classes"),
        ({"loss": "mse", "class_weights": "1,2,3"}, "applies only to"),
        ({"loss": "focal", "class_weights": "1,2"}, "has 2 numbers, and 'y' has 3 classes"),
        ({"loss": "focal", "class_weights": "balanced"}, "only finetune"),
        ({"loss": "focal", "class_weights": "1,-1,1"}, "numbers from 0 up"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ad.UsageError, match=message):
        ad.grad(VECTORS, **options)
