"""Bad data, options and files are named before the first step, and nothing is written."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.runtime.problems import assert_same_state, classifier, in_batches, labelled, write_data, write_step
from tests.support.command import assert_refuses, succeeds
from tests.support.models import parse, random, write

X, LABELS = labelled(50).values()


def but_last(array, value):
    return np.append(array.ravel()[:-1], value).reshape(array.shape)


def refuses(step, data, message, *flags):
    assert_refuses(step.parent, message, "fit", step, "--data", data, "-o", step.with_name("out"), *flags)


@pytest.mark.parametrize("option", ["--data", "--validation"])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "labels": LABELS}, "lacks 'target' and holds 'labels'. Its keys must be x, target"),
        ({"x": X[:, :3], "target": LABELS}, "has shape [50, 3], but the model takes [examples, 4]"),
        ({"x": X, "target": X[:, :3]}, "has shape [50, 3], and is neither labels nor one-hot rows"),
        ({"x": X, "target": LABELS[:49]}, "has 49 examples, but 'x' has 50"),
        ({"x": X[:0], "target": LABELS[:0]}, "holds no examples"),
        ({"x": X, "target": but_last(LABELS, 3)}, "holds the label 3, but 'y' has 3 classes"),
        ({"x": X, "target": but_last(LABELS, -1)}, "holds the label -1"),
        ({"x": X, "target": but_last(LABELS, 0.5)}, "holds 0.5, which does not fit the model's int64"),
        ({"x": but_last(X, 1e60), "target": LABELS}, "holds 1e+60, which does not fit the model's float32"),
        ({"x": X, "target": LABELS.astype(str)}, "but the model takes int64"),
        ({"x": X, "target": LABELS.astype(object)}, "Save plain arrays"),
    ],
)
def test_bad_data(step, data, arrays, message, option):
    refuses(step, data, message, option, write_data(step.with_name("bad.npz"), arrays))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs=0", "--epochs must be 1 or more"),
        ("--batch-size=0", "--batch-size must be 1 or more"),
        ("--checkpoint-every=-1", "--checkpoint-every must be 1 or more"),
        ("--learning-rate=nan", "--learning-rate must be a number"),
        ("--warmup=-1", "--warmup must be 0 or more"),
        ("--seed=-1", "--seed must be from 0"),
        ("--threads=0", "--threads must be from 1"),
        ("--provider=Abacus", "has no Abacus"),
        ("--data=absent.npz", "cannot read absent.npz"),
        ("--state=absent", "cannot read the state file absent"),
        ("--output=absent/out", "the folder absent does not exist"),
    ],
)
def test_bad_options(step, data, flags, message):
    refuses(step, data, message, flags)


@pytest.mark.parametrize("name", ["step.onnx", "step.state.safetensors", "data.npz"])
def test_the_output_replaces_no_input(step, data, name):
    refuses(step, data, "is never overwritten", "-o", step.parent / ".." / step.parent.name / name)


def test_files_of_the_wrong_kind(step, data, tmp_path):
    refuses(step, step, "Save plain arrays")
    refuses(write(classifier(), tmp_path / "plain.onnx"), data, "is not a step model")
    for name, optimizer in (("a", "adam"), ("b", "sgd")):
        flags = ["--loss=cross-entropy", "--optimizer", optimizer, "--split"]
        succeeds("grad", tmp_path / "plain.onnx", *flags, "-o", tmp_path / f"{name}.onnx")
    refuses(tmp_path / "a.update.onnx", data, "is only half of a step")
    refuses(step, data, "lacks 'w1.exp_avg'", "--state", tmp_path / "b.state.safetensors")
    refuses(tmp_path / "b.onnx", data, "does not take", "--state", tmp_path / "a.state.safetensors")
    (tmp_path / "b.update.onnx").replace(tmp_path / "a.update.onnx")
    refuses(tmp_path / "a.onnx", data, "belong to different steps")
    refuses(tmp_path / "b.onnx", data, "b.update.onnx")


def test_the_state_of_another_model(step, data, tmp_path):
    other = classifier()
    other.graph.initializer[0].raw_data = random(4, 6, seed=1).tobytes()
    write_step(tmp_path / "other.onnx", other)
    refuses(step, data, "a model with other weights", "--state", tmp_path / "other.state.safetensors")
    ad.fit(step, data, output=tmp_path / "trained")
    with pytest.raises(ad.UsageError, match="other weights"):
        ad.export(other, tmp_path / "trained")
    with pytest.raises(ad.UsageError, match=r"'b1' has shape \[5\] in the state, not \[6\]"):
        ad.Trainer(step, ad.initial_state(step) | {"b1": np.zeros(5)})


def test_a_fixed_batch(data, tmp_path):
    step = write_step(tmp_path / "fixed.onnx", classifier(64), target="popart")
    refuses(step, data, "Give --batch-size 64", "--batch-size=32")
    refuses(step, data, "holds 50 examples, and the model takes 64")
    wrapping = write_data(tmp_path / "wide.npz", {"x": X, "target": but_last(LABELS, 2**32)})
    refuses(step, wrapping, "holds 4294967296, which does not fit the model's int32")


@pytest.mark.parametrize("loss", ["y=cross-entropy", "scores=cross-entropy"])
def test_classes_are_counted_where_none_are_declared(loss, tmp_path):
    text = "g (float[N, 4] x) => (float[?, ?] y) { scores = MatMul(x, w)  y = Softmax(scores) }"
    step = write_step(tmp_path / "step.onnx", parse(text, w=random(4, 2)), loss=[loss])
    refuses(step, write_data(tmp_path / "d.npz", labelled(50)), "has 2 classes")


def test_bce_takes_probabilities(tmp_path):
    data = write_data(tmp_path / "d.npz", {"x": X, "target": np.sign(X[:, :3])})
    refuses(write_step(tmp_path / "step.onnx", loss=["bce"]), data, "holds -1.0, but bce takes 0 to 1")


def test_a_trainer_outlives_a_bad_batch(step):
    trainer = ad.Trainer(step)
    with pytest.raises(ad.UsageError, match="label 7"):
        trainer.step({"x": X, "target": but_last(LABELS, 7)})
    with pytest.raises(ad.UsageError, match="the batch is a tuple"):
        trainer.step((X, LABELS))
    with pytest.raises(ad.UsageError, match="never overwritten"):
        trainer.save(step.with_name("step.state.safetensors"))
    assert_same_state(trainer.state, ad.initial_state(step))


def test_a_failure_in_the_model_names_the_shapes(tmp_path):
    source = parse("g (int64[N] x) => (float[N, 3] y) { i = Abs(x)  y = Gather(w, i) }", w=random(2, 3))
    data = write_data(tmp_path / "d.npz", {"x": np.full(50, 9), "target": LABELS})
    refuses(write_step(tmp_path / "step.onnx", source), data, "the model cannot run on x[")


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (iter([]), {"epochs": 2}, "an iterator lasts only one epoch"),
        (iter([]), {"schedule": "cosine"}, "needs the number of batches"),
        ([], {}, "gave no batch"),
        (3, {}, "Give a path, arrays by input name, or batches"),
        ([*in_batches(labelled(4), 2), {"x": X}], {}, "batch 3 of the data lacks 'target'"),
        ([], {"resume": True}, "checkpoints need a file"),
    ],
)
def test_bad_iterables(step, batches, options, message):
    with pytest.raises(ad.UsageError, match=message):
        ad.fit(step, batches, **options)


def test_a_model_proto_needs_its_state():
    with pytest.raises(ad.UsageError, match=r"ad\.initial_state"):
        ad.Trainer(ad.grad(classifier(), loss=["mse"], optimizer="sgd"))
