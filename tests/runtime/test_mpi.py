"""Two ranks against one process."""

import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import onnx_autodiff as ad
from tests.runtime import shared_batches
from tests.runtime.faults import AT_A_STEP
from tests.runtime.mpi import find_mpiexec, on_two_ranks, python_on_ranks
from tests.runtime.needs import require
from tests.runtime.problems import assert_same_state, classifier, labelled, with_modes, write_data, write_step
from tests.support.command import assert_refuses, succeeds
from tests.support.devices import webgpu
from tests.support.models import parse, random, write

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def mpi():
    require(find_mpiexec(), "mpi4py and mpiexec: run `make install-mpi`")


@pytest.fixture
def arguments(step, data, tmp_path):
    """Six steps in each epoch, the last of five examples."""
    return ["fit", step, "--data", data, "--epochs=3", "--batch-size=9", "--learning-rate=0.01", "-o", tmp_path / "out"]


def assert_is_as_one_process(arguments, folder):
    succeeds(*arguments, "-o", folder / "alone")
    assert_same_state(load_file(folder / "out"), load_file(folder / "alone"), atol=1e-5)


def test_any_split_of_a_batch_gives_the_update_of_one_process(mpi, tmp_path, subtests):
    code = "import sys; from tests.runtime.shared_batches import write_outcomes; write_outcomes(sys.argv[1])"
    outcome = python_on_ranks(2, code, tmp_path)
    assert outcome.code == 0, outcome.err

    def on_both(name):
        first, second = (load_file(tmp_path / f"{name}.{rank}") for rank in (0, 1))
        assert_same_state(first, second)
        return first

    for name, case in shared_batches.cases().items():
        with subtests.test(name):
            assert_same_state(on_both(name), shared_batches.outcome(*case), atol=1e-5)
    with subtests.test("the running mean is that of the whole batch"):
        alone = shared_batches.fitted(with_modes(), [labelled(7)], {}).state
        np.testing.assert_allclose(on_both("statistics")["mean"], alone["mean"], atol=1e-6)
    with subtests.test("each rank draws its own masks"):
        first, second = on_both("masks")["w"] != 0
        assert all(0.35 < np.mean(mask) < 0.65 for mask in (first, second, first == second))


def test_the_command_on_a_split_step_of_fixed_size(mpi, step, tmp_path):
    source, data = write(classifier(4), tmp_path / "m.onnx"), write_data(tmp_path / "d.npz", labelled(43))
    succeeds("grad", source, "--loss=cross-entropy", "--optimizer=adam", "--split", "-o", tmp_path / "half.onnx")
    outcome = on_two_ranks(
        "fit", tmp_path / "half.onnx", "--data", data, "--no-shuffle", "-o", tmp_path / "out", "--json"
    )
    assert (outcome.code, outcome.json["steps"]) == (0, 5)
    assert outcome.err.count("warning: ") == outcome.err.count("epoch 1/1") == 1
    used = {name: array[:40] for name, array in labelled(43).items()}
    assert_same_state(load_file(tmp_path / "out"), ad.fit(step, used, batch_size=8, shuffle=False).state, atol=1e-5)


def test_ranks_on_a_device_train_as_one_process_on_the_cpu(mpi, arguments, tmp_path):
    outcome = on_two_ranks(*arguments, "--provider", webgpu())
    assert outcome.code == 0, outcome.err
    assert_is_as_one_process(arguments, tmp_path)


def test_a_killed_rank_stops_the_job_which_then_resumes(mpi, arguments, tmp_path):
    outcome = on_two_ranks(*arguments, "--checkpoint-every=4", setup=AT_A_STEP.format(step=10, rank=1, name="SIGKILL"))
    assert outcome.code != 0
    assert load_file(tmp_path / "out")["optimizer.step"] == 8
    resumed = on_two_ranks(*arguments, "--resume")
    assert (resumed.code, resumed.out.count("Wrote"), resumed.err.count("epoch 1/3")) == (0, 1, 0), resumed.err
    assert_is_as_one_process(arguments, tmp_path)


def test_an_interrupt_of_any_rank_saves_what_one_process_can_resume(mpi, arguments, tmp_path):
    outcome = on_two_ranks(*arguments, setup=AT_A_STEP.format(step=10, rank=1, name="SIGINT"))
    assert (outcome.code, outcome.err.count("holds step 10")) == (130, 1), outcome.err
    succeeds(*arguments, "--resume")
    assert_is_as_one_process(arguments, tmp_path)


@pytest.mark.parametrize(
    ("flag", "message"), [("--data=absent", "error: rank 1: cannot read absent"), ("--seed=1", "rank 1 differs")]
)
def test_a_failure_before_training_is_reported_once(mpi, arguments, flag, message):
    setup = f"import sys; from mpi4py import MPI; sys.argv += [{flag!r}] * MPI.COMM_WORLD.rank"
    outcome = on_two_ranks(*arguments, setup=setup)
    assert (outcome.code, outcome.err.count("error: ")) == (2, 1)
    assert message in outcome.err


def test_a_rank_that_fails_in_a_step_stops_the_job_with_its_message(mpi, tmp_path):
    data = write_data(tmp_path / "d.npz", {"x": [[0], [1], [2], [77]], "target": np.zeros((4, 1, 5))})
    source = parse("g (int64[N, 1] x) => (float[N, 1, 5] y) { i = Abs(x)  y = Gather(w, i) }", w=random(5, 5))
    step = write_step(tmp_path / "step.onnx", source, loss=["mse"])
    outcome = on_two_ranks("fit", step, "--data", data, "--no-shuffle", "-o", tmp_path / "out")
    assert outcome.code != 0
    assert "error: rank 1: the model cannot run on" in outcome.err and "77" in outcome.err


def test_a_loss_that_cannot_be_shared_is_refused(mpi, tmp_path):
    data = write_data(tmp_path / "d.npz", {"x": labelled(8)["x"]})
    step = write_step(tmp_path / "step.onnx", shared_batches.TWO_HEADS, loss=["y=mean", "z=sum"])
    assert_refuses(
        tmp_path, "all means or all sums", "fit", step, "--data", data, "-o", tmp_path / "o", how=on_two_ranks
    )


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_without_mpi4py_only_a_launch_fails_and_says_what_to_install(arguments, variable, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    succeeds(*arguments)
    monkeypatch.setenv(variable, "2")
    assert_refuses(tmp_path, "pip install mpi4py", *arguments)
