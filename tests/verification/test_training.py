"""`verify` passes right loss and step models, and fails each one that was broken."""

import json

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.training import kinds, mode, optimizers, step
from onnx_autodiff.verification.training.checks import BATCH_NORM, LOSS, ORIGINAL, UPDATE
from tests.support.command import command, succeeds
from tests.support.models import linear, parse, random, write
from tests.verification.faults import altered, assert_passes, failed, scaled


def classifier(ending="Identity"):
    text = f"g (float[n, t, 4] x) => (float[n, t, 5] y) {{ p = MatMul(x, w)  z = Add(p, b)  y = {ending}(z) }}"
    return parse(text, w=random(4, 5), b=random(5))


def with_modes():
    return parse(
        """g (float[n, 3, 4] x) => (float[n, 3, 4] y) {
        p = MatMul(x, w)  q = BatchNormalization<momentum = 0.8>(p, gain, bias, mean, variance)
        r = Relu(q)  y = Dropout(r, ratio) }""",
        w=random(4, 4),
        ratio=np.float32(0.3),
        variance=np.float32([1, 2, 3]),
        **{name: random(3, seed=seed) for seed, name in enumerate(("gain", "bias", "mean"))},
    )


def half():
    text = "g (float16[n, 4] x) => (float16[n, 5] y) { p = MatMul(x, w)  y = Tanh(p) }"
    return parse(text, w=random(4, 5, dtype=np.float16) / 2)


def passed(report):
    assert_passes(report)
    return {check.name for check in report.checks}


LOSSES = [
    *(("Identity", {"loss": kind}) for kind in (*kinds.FORMULAS, "sum", "mean")),
    *(("Softmax", {"loss": kind}) for kind in ("cross-entropy", "kl", "bce")),
    ("Sigmoid", {"loss": "bce"}),
    ("Identity", {"loss": "cross-entropy", "label_smoothing": 0.2, "ignore_index": 1, "class_axis": 1}),
    ("Identity", {"loss": "kl", "class_axis": 1, "reduction": "sum"}),
    ("Tanh", {"loss": ["y=cross-entropy*0.5", "y=mse*2", "z=l1"], "weights": "inputs"}),
]


@pytest.mark.parametrize(("ending", "options"), LOSSES, ids=str)
def test_losses(ending, options):
    assert {LOSS, ORIGINAL} < passed(ad.verify(classifier(ending), **options))


@pytest.mark.parametrize("kind", kinds.FORMULAS)
def test_a_wrong_loss_fails_although_its_gradient_is_right(monkeypatch, kind):
    right = kinds.FORMULAS[kind]
    monkeypatch.setitem(kinds.FORMULAS, kind, lambda *arguments: right(*arguments) * 1.01)
    assert failed(ad.verify(classifier(), loss=kind)) == [LOSS]


def test_a_loss_model(tmp_path):
    text = "g (float[a, b] p, float[a, b] wanted) => (float[a, b] l) { d = Sub(p, wanted)  l = Cosh(d) }"
    assert_passes(ad.verify(linear(), loss=str(write(parse(text), tmp_path / "loss.onnx")), optimizer="sgd"))


def test_targets_from_data():
    data = {"x": random(7, 2, 4), "target": np.ones((7, 2), np.int64)}
    report = ad.verify(classifier(), loss="cross-entropy", optimizer="adam", data=data)
    assert_passes(report)
    assert report.input_shapes == ({"x": [7, 2, 4], "target": [7, 2]},)


# Each optimizer with every option away from its default.
SETTINGS = {
    "sgd": {"momentum": 0.9, "dampening": 0.2},
    "sgd nesterov": {"momentum": 0.9, "nesterov": True},
    "adam": {"betas": [0.8, 0.9], "eps": 1e-2, "amsgrad": True},
    "adamw": {"betas": [0.8, 0.9], "eps": 1e-2, "amsgrad": True},
    "adamax": {"betas": [0.8, 0.9], "eps": 1e-2},
    "lamb": {"betas": [0.8, 0.9], "eps": 1e-2},
    "adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 1e-2},
    "rmsprop": {"alpha": 0.8, "eps": 1e-2, "momentum": 0.5, "centered": True},
    "adadelta": {"rho": 0.7, "eps": 1e-2},
}
COMMON = {"weight_decay": 0.1, "maximize": True, "no_decay": ["b"], "clip_norm": 0.5, "accumulate": 3}


def step_model(name, **options):
    return ad.grad(classifier(), loss="mse", optimizer=name.split()[0], **options)


def claiming(derived, **claims):
    """A copy whose metadata claims other options than it was built with."""
    copy = onnx.ModelProto()
    copy.CopyFrom(derived)
    (entry,) = (entry for entry in copy.metadata_props if entry.key == "onnx_autodiff")
    record = json.loads(entry.value)
    for table in (record["transforms"][-1]["options"], record["transforms"][-1]["step"]["hyperparameters"]):
        table.update((name, value) for name, value in claims.items() if name in table)
    entry.value = json.dumps(record)
    return copy


@pytest.mark.parametrize("name", SETTINGS)
def test_optimizers(name):
    for options in ({}, SETTINGS[name] | COMMON):
        assert UPDATE in passed(ad.verify(classifier(), step_model(name, **options)))


@pytest.mark.parametrize("name", SETTINGS)
def test_each_option_of_an_optimizer_is_checked(name):
    options = SETTINGS[name] | COMMON
    _, update = step_model(name, split=True, **options)
    assert ad.verify(classifier(), update).status == "pass"
    for option, value in options.items():
        others = {"betas": [0.8, 0.85], "no_decay": [], "accumulate": 2}
        wrong = others[option] if option in others else value is not True and value / 2
        if option != "initial_accumulator_value":  # That is a starting state, and no part of the update.
            assert failed(ad.verify(classifier(), claiming(update, **{option: wrong}))) == [UPDATE], option


@pytest.mark.parametrize("output", ["w_next", "b.exp_avg_next", "w.exp_avg_sq_next"])
@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_next_state_fails(output, factor):
    report = ad.verify(classifier(), scaled(step_model("adamw"), output, factor))
    assert failed(report) == [UPDATE]
    assert output in report.checks[-1].reason


def test_a_wrong_counter_or_flag_fails():
    for change in (("optimizer.step_next", "Add", np.int32(1)), ("step_applied", "Or", True)):
        assert failed(ad.verify(classifier(), altered(step_model("adam"), *change))) == [UPDATE]


def test_a_missing_bias_correction_fails(monkeypatch):
    monkeypatch.setattr(optimizers.Update, "bias", lambda u, beta: u.count / u.count)
    assert failed(ad.verify(classifier(), step_model("adam"))) == [UPDATE]


def test_a_wrong_gradient_fails_although_adam_would_hide_its_scale():
    assert "w" in failed(ad.verify(classifier(), scaled(step_model("adam"), "w_grad", 1.01)))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "dropout": "on", "accumulate": 2},
        {"optimizer": "adam", "batchnorm": "frozen"},
        {"optimizer": "adam", "freeze": ["gain", "bias"]},
        {"dropout": "off"},
    ],
    ids=str,
)
def test_training_mode(options):
    checks = passed(ad.verify(with_modes(), loss="mse", **options))
    assert (BATCH_NORM in checks) == ("accumulate" in options)


def test_wrong_batch_statistics_fail(monkeypatch):
    derived = ad.grad(with_modes(), loss="mse", optimizer="sgd")
    assert BATCH_NORM in failed(ad.verify(with_modes(), scaled(derived, "variance_observed", 1.01)))
    monkeypatch.setattr(mode, "divide_by_count", lambda total, size: total / 100)
    # The gradients' formula holds only for the true mean, so they fail too.
    assert failed(ad.verify(with_modes(), loss="mse", optimizer="sgd")) == [BATCH_NORM, "w", "gain"]


def test_untied_weights():
    source = parse("g (float[n, 3] x) => (float[n, 3] y) { a = Add(x, b)  s = Sin(a)  y = Mul(s, b) }", b=random(3))
    report = ad.verify(source, untie="b")
    assert ORIGINAL in passed(report)
    assert len(report.gradients) == 2


@pytest.mark.parametrize("options", [{}, {"weights": "inputs"}, {"loss": "mse", "optimizer": "adamw"}], ids=str)
def test_adapters(options):
    assert_passes(ad.verify(linear(), lora="w", **options))
    if options:
        derived = scaled(ad.grad(linear(), lora="w", **options), "w.lora_A_grad", 1.01)
        assert "w.lora_A" in failed(ad.verify(linear(), derived))


def test_loss_scaling(monkeypatch):
    assert UPDATE in passed(ad.verify(half(), loss="mse", optimizer="adam"))
    monkeypatch.setattr(step, "_GROWTH_INTERVAL", 3000)
    assert failed(ad.verify(half(), loss="mse", optimizer="adam")) == [UPDATE]
    monkeypatch.setattr(step.LossScale, "remove_from", lambda self, g: g)
    assert "w" in failed(ad.verify(half(), loss="mse", optimizer="adam"))


@pytest.mark.parametrize(("old", "new"), [('"w_grad"', '"v_grad"'), ('"betas"', '"gammas"'), ('"b_next"', '"b"')])
def test_metadata_that_does_not_fit_the_step(old, new):
    derived = step_model("adam")
    derived.metadata_props[-1].value = derived.metadata_props[-1].value.replace(old, new)
    with pytest.raises(ad.FileError, match="does not fit its graph"):
        ad.verify(classifier(), derived)


def test_popart():
    assert UPDATE in passed(ad.verify(linear(), loss="cross-entropy", optimizer="adam", target="popart", dim="n=3"))


def test_the_commands(tmp_path):
    path, options = write(with_modes(), tmp_path / "m.onnx"), ["--loss", "mse", "--optimizer", "adamw"]
    assert UPDATE in succeeds("verify", path, *options).out
    succeeds("grad", path, *options, "--verify", "--split")
    assert BATCH_NORM in succeeds("verify", path, tmp_path / "m.grad.onnx").out
    assert succeeds("verify", path, tmp_path / "m.grad.update.onnx").out.startswith("PASS: the update")
    other = with_modes()
    other.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(random(4, 4, seed=1), "w"))
    outcome = command("verify", write(other, tmp_path / "other.onnx"), tmp_path / "m.grad.onnx")
    assert (outcome.code, "'w' does not start as the source's weight" in outcome.out) == (1, True)


def test_a_loss_model_gets_labels_of_its_own_classes(tmp_path):
    text = """g (float[n, 32] y, int64[n] labels) => (float l) {
        z = MatMul(y, head)  l = SoftmaxCrossEntropyLoss(z, labels) }"""
    loss = write(parse(text, head=random(32, 3)), tmp_path / "loss.onnx")
    ad.verify(linear(), loss=str(loss), optimizer="sgd").raise_for_failure()
