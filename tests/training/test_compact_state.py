"""A compact state is smaller, and is the same state to every reader."""

import json

import pytest
import safetensors.numpy

import onnx_autodiff as ad
from tests.runtime.problems import assert_same_state, labelled, with_modes, write_data, write_step
from tests.support.command import assert_refuses, succeeds
from tests.support.models import as_proto

TRAINED = {"w1", "w2", "scale", "bias", "mean", "var", "optimizer.step", "optimizer.seed"}


def state_of(step):
    return step.with_suffix(".state.safetensors")


@pytest.fixture
def steps(tmp_path):
    return [write_step(tmp_path / f"{c}.onnx", with_modes(), compact_state=c) for c in (False, True)]


def test_only_slots_of_zeros_are_left_out(steps, tmp_path):
    assert safetensors.numpy.load_file(state_of(steps[1])).keys() == TRAINED
    _, again = ad.save(ad.load(steps[1]), tmp_path / "again.onnx")
    assert again.read_bytes() == state_of(steps[1]).read_bytes()
    options = {"optimizer": "adagrad", "initial_accumulator_value": 0.5, "lora": "w1", "accumulate": 2}
    kept = safetensors.numpy.load_file(state_of(write_step(tmp_path / "s.onnx", compact_state=True, **options)))
    assert {"w1.lora_B", "w1.lora_B.sum"} <= kept.keys() and "w1.lora_B.grad" not in kept


def test_every_reader_fills_them_in(steps, tmp_path):
    (whole, compact), data, source = steps, labelled(20), tmp_path / "True.source.onnx"
    assert_same_state(ad.initial_state(compact), ad.initial_state(whole))
    assert_same_state(ad.Trainer(compact).state, ad.initial_state(whole))
    expected = ad.fit(whole, data, threads=1).state
    assert_same_state(ad.fit(compact, data, threads=1).state, expected)
    assert_same_state(ad.fit(whole, data, state=state_of(compact), threads=1).state, expected)
    assert as_proto(ad.export(source, state_of(compact))) == as_proto(ad.export(source, state_of(whole)))
    succeeds("verify", source, compact)


def test_halves_share_a_compact_state(steps, tmp_path):
    flags, split = ["--loss=cross-entropy", "--optimizer=adam", "--compact-state", "--split"], tmp_path / "split.onnx"
    succeeds("grad", tmp_path / "True.source.onnx", *flags, "-o", split)
    assert safetensors.numpy.load_file(state_of(split)).keys() == TRAINED
    assert_same_state(ad.Trainer(split).state, ad.initial_state(steps[0]))


def test_what_is_really_missing_is_refused(steps, tmp_path):
    data, state = write_data(tmp_path / "data.npz", labelled(20)), state_of(steps[1])
    with safetensors.safe_open(state, "numpy") as file:
        header = json.loads(file.metadata()["onnx_autodiff"])
    arrays, zeros = safetensors.numpy.load_file(state), header["zeros"]
    for listed, message in [
        ({name: entry for name, entry in zeros.items() if name != "w1.exp_avg"}, "lacks 'w1.exp_avg'"),
        (zeros | {"w1.exp_avg": {"type": "float32", "shape": [5]}}, "has shape [5]"),
        (zeros | {"w1.exp_avg": {}}, "cannot read the state file"),
    ]:
        safetensors.numpy.save_file(arrays, state, {"onnx_autodiff": json.dumps(header | {"zeros": listed})})
        assert_refuses(tmp_path, message, "fit", steps[1], "--data", data, "-o", tmp_path / "out")
    assert_refuses(tmp_path, "needs --optimizer", "grad", tmp_path / "True.source.onnx", "--compact-state")
