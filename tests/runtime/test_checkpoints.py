"""A run that is broken off and resumed ends exactly as an unbroken one does."""

import signal

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.graph.state import read_file
from tests.runtime.faults import AT_A_STEP, HALFWAY_THROUGH_A_CHECKPOINT
from tests.runtime.problems import assert_same_state, in_batches, labelled, with_modes, write_step
from tests.support.command import assert_refuses, contents, in_process_of_its_own, succeeds


@pytest.fixture
def arguments(data, tmp_path):
    """Seven steps in each epoch, with everything that depends on the step's number."""
    step = write_step(tmp_path / "step.onnx", with_modes(), accumulate=2)
    flags = ["--epochs=3", "--batch-size=8", "--schedule=cosine", "--warmup=3", "--seed=5", "--threads=1"]
    return ["fit", step, "--data", data, "--validation", data, *flags, "-o", tmp_path / "out"]


def assert_resumes_from(steps, arguments, folder):
    assert read_file(folder / "out").arrays["optimizer.step"] == steps // 2
    succeeds(*arguments, "--resume")
    resumed = contents(folder)
    succeeds(*arguments)
    assert resumed == contents(folder)
    assert not list(folder.glob(".*"))


def test_a_kill_during_a_checkpoint_loses_nothing(arguments, tmp_path):
    setup = HALFWAY_THROUGH_A_CHECKPOINT.format(number=4)  # After steps 4, 7, 8 and 12
    assert in_process_of_its_own(*arguments, "--checkpoint-every=4", setup=setup).code == -signal.SIGKILL
    assert_resumes_from(8, arguments, tmp_path)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_saves_a_checkpoint(arguments, name, tmp_path):
    outcome = in_process_of_its_own(*arguments, setup=AT_A_STEP.format(step=11, rank=0, name=name))
    assert outcome.code == 130
    assert "holds step 11. Go on with --resume." in outcome.err
    assert_resumes_from(11, arguments, tmp_path)


def test_resuming_starts_afresh_goes_further_or_has_nothing_to_do(modal_step, tmp_path):
    batches = in_batches(labelled(20), 8)
    for epochs in (1, 3, 3):
        resumed = ad.fit(modal_step, batches, epochs=epochs, seed=np.int64(0), output=tmp_path / "out", resume=True)
    unbroken = ad.fit(modal_step, batches, epochs=3)
    assert_same_state(resumed.state, unbroken.state)
    assert resumed.epochs == unbroken.epochs


def test_an_iterable_resumes_within_an_epoch(modal_step, tmp_path):
    def batches(breaks):
        yield from in_batches(labelled(40), 8)[:3]
        if breaks:
            raise ConnectionError
        yield from in_batches(labelled(40), 8)[3:]

    handler, options = signal.getsignal(signal.SIGINT), {"output": tmp_path / "out", "checkpoint_every": 2}
    with pytest.raises(ConnectionError):
        ad.fit(modal_step, batches(breaks=True), **options)
    assert signal.getsignal(signal.SIGINT) is handler
    resumed = ad.fit(modal_step, batches(breaks=False), resume=True, **options)
    assert_same_state(resumed.state, ad.fit(modal_step, batches(breaks=False)).state)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--batch-size=4", "the --batch-size was 8"),
        ("--seed=6", "the --seed was 5"),
        ("--learning-rate=1", "the --learning-rate was 0.001"),
        ("--epochs=4", "the number of steps of the cosine was 21"),
    ],
)
def test_resuming_another_run_is_refused(arguments, flag, message, tmp_path):
    succeeds(*arguments)
    assert_refuses(tmp_path, message, *arguments, "--resume", flag)


def test_a_trainers_file_starts_a_run_but_is_no_checkpoint(step, data, tmp_path):
    trainer = ad.Trainer(step)
    trainer.step(labelled(8))
    trainer.save(tmp_path / "saved")
    assert_refuses(tmp_path, "give it as --state", "fit", step, "--data", data, "-o", tmp_path / "saved", "--resume")
    trainer.step(labelled(9))
    assert_same_state(ad.fit(step, [labelled(9)], state=tmp_path / "saved").state, trainer.state)
