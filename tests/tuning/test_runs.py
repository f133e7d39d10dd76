"""The output folder, interrupts, several ranks, and missing packages."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.runtime.mpi import find_mpiexec, on_two_ranks
from tests.runtime.needs import require
from tests.support.command import assert_refuses, contents, succeeds
from tests.tuning.models import sentences, write_csv

pytestmark = pytest.mark.filterwarnings("ignore:training made the model worse")


@pytest.mark.parametrize("frozen", [[], ["table", "wq"]])
def test_an_interrupted_run_resumes_to_the_same_files(frozen, bert, tickets, tmp_path):
    options = {"epochs": 3, "batch_size": 16, "add_dropout": 0.1, "freeze": frozen}

    def interrupt(now):
        if (now.epoch.number, now.epoch.steps) == (2, 2):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt, match="Go on with --resume"):
        ad.finetune(bert, tickets, output="parts", progress=interrupt, **options)
    assert [file.name for file in Path("parts").iterdir()] == ["state.safetensors"]
    other = write_csv(tmp_path / "other.csv", "text,label", sentences(90, seed=1))
    with pytest.raises(ad.UsageError, match="Resume with the same"):
        ad.finetune(bert, other, output="parts", resume=True, **options)
    with pytest.raises(ad.UsageError, match="Resume with the same"):
        ad.finetune(bert, tickets, validation=other, output="parts", resume=True, **options)
    ad.finetune(bert, tickets, output="parts", resume=True, **options)
    ad.finetune(bert, tickets, output="whole", **options)
    assert contents("parts") == contents("whole")


def test_only_its_own_files_are_replaced(network, table, tmp_path):
    command = ["finetune", network, "--data", table, "--epochs=1", "-o"]
    succeeds(*command, "a/b")
    (tmp_path / "a/b/.DS_Store").touch()
    succeeds(*command, "a/b")
    assert_refuses(tmp_path, "holds other files, such as 'curves.svg'", *command, "a/b", "--prepare-only")
    assert_refuses(tmp_path, "which is read", "finetune", "a/b", *command[2:], "a/b")
    assert_refuses(tmp_path, "which is read", *command, "a/b", "--teacher=a/b")
    (tmp_path / "fitted").mkdir()
    ad.fit(
        ad.grad(network / "onnx/model.onnx", loss="mean", optimizer="sgd"),
        {"x": np.eye(2)},
        output="fitted/state.safetensors",
    )
    assert_refuses(tmp_path, "such as 'state.safetensors'", *command, "fitted")
    (tmp_path / "a/b/notes.txt").touch()
    assert_refuses(tmp_path, "such as 'notes.txt'", *command, "a/b")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/model.onnx").write_text("precious")
    assert_refuses(tmp_path, "such as 'model.onnx'", *command, "theirs")
    assert_refuses(tmp_path, "is a file", *command, table)


def test_a_prepared_step_trains_and_exports_like_any_other(network, tmp_path):
    data = write_csv(tmp_path / "rows.csv", "a,b,label", [(i, -i, "ab"[i % 2]) for i in range(20)])
    succeeds("finetune", network, "--data", data, "--prepare-only", "--verify", "-o", "out")
    assert sorted(map(str, contents("out"))) == ["config.json", "recipe.json", "step.onnx", "step.state.safetensors"]
    recipe, arrays = json.loads(Path("out/recipe.json").read_text()), {"x": np.eye(2), "target": np.arange(2)}
    fitted = ad.fit("out/step.onnx", arrays, validation=arrays, **recipe["fit"])
    assert fitted.kept.metrics["accuracy"] == 1
    assert [output.name for output in ad.export(network / "onnx/model.onnx", fitted.state).graph.outputs] == ["logits"]


def test_choosing_the_file(network, table, tmp_path):
    (network / "onnx/model.onnx").rename(network / "onnx/a.onnx")
    assert ad.evaluate(network, table).examples == 120
    (network / "onnx/b.onnx").write_text("not this one")
    assert_refuses(tmp_path, "onnx/a.onnx, onnx/b.onnx, as with --file", "evaluate", network, "--data", table)
    assert ad.evaluate(network, table, file="a.onnx").examples == 120
    assert_refuses(tmp_path, "no such file or folder", "evaluate", "mlp/nowhere", "--data", table)


def test_a_model_without_a_head_cannot_be_evaluated(bert, tickets, tmp_path):
    assert_refuses(tmp_path, "Train the model for them with `finetune`", "evaluate", bert, "--data", tickets)


@pytest.mark.parametrize(
    ("module", "model", "data", "extra"),
    [
        ("tokenizers", "bert", "tickets.csv", "text"),
        ("PIL.Image", "resnet", "photos", "images"),
        ("pyarrow", "mlp", "a.parquet", "tables"),
    ],
)
def test_a_missing_package_names_its_extra(
    module, model, data, extra, bert, resnet, network, tickets, photos, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, module, None)
    assert_refuses(tmp_path, f"pip install 'onnx-autodiff[{extra}]'", "finetune", model, "--data", data)


@pytest.mark.external
@pytest.mark.parametrize("flags", [[], ["--freeze=table", "--freeze=wq", "--class-weights=1,2,3"]])
def test_two_ranks_train_as_one_process(flags, bert, tickets):
    require(find_mpiexec(), "mpi4py and mpiexec: run `make install-mpi`")
    command = ["finetune", bert, "--data", tickets, "--epochs=2", "--batch-size=9", *flags, "--json", "-o"]
    alone, shared = succeeds(*command, "one").json, on_two_ranks(*command, tickets.with_name("two"))
    assert shared.code == 0, shared.err
    assert shared.json["after"] == pytest.approx(alone["after"], 1e-3)
    assert shared.err.count("The task is") == 1


def test_tokenizers_with_another_interface_is_named(bert, tickets, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    assert_refuses(tmp_path, "tokenizers before 1", "finetune", bert, "--data", tickets)
