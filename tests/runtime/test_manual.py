"""The examples on the pages about training run and learn, and their tables are complete."""

import re
import shlex
import shutil

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.options.losses import LOSSES
from onnx_autodiff.options.optimizers import OPTIMIZERS, SLOTS
from tests.support.command import succeeds
from tests.support.models import ROOT, op_types

NAMES = ("training", "step-model", "fit", "losses", "optimizers", "onnxruntime-training")
PAGES = {name: (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8").replace("\\\n", "") for name in NAMES}
MANUAL = "".join(PAGES.values())


def blocks(language, page=MANUAL):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture
def folder(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(digits, tmp_path / "digits"))
    return tmp_path / "digits"


def test_the_commands_train_the_cnn(folder, example):
    assert {"BatchNormalization", "Dropout"} <= set(op_types(folder / "digits.onnx"))
    assert example["accuracy"](folder, folder / "digits.onnx") < 0.3
    for line in blocks("sh")[0].splitlines():
        succeeds(*shlex.split(line)[1:])
    assert {"optimizer.seed", "norm1.mean"} <= set(ad.initial_state("step.onnx"))
    assert example["accuracy"](folder, folder / "trained.onnx") >= 0.93


@pytest.mark.parametrize("code", blocks("python", PAGES["step-model"] + PAGES["fit"]), ids=["loop", "fit", "Trainer"])
def test_the_python_examples_learn(code, folder, example):
    before = set(folder.iterdir())
    exec(code, {})
    (written,) = set(folder.iterdir()) - before
    if written.suffix != ".onnx":
        (written,) = ad.save(ad.export("digits.onnx", written), "exported.onnx")
    assert example["accuracy"](folder, written) > 0.8


@pytest.mark.parametrize("name", ["fit", "losses", "optimizers", "onnxruntime-training"])
def test_the_opening_commands_run(name, folder):
    for line in blocks("sh", PAGES[name])[0].splitlines():
        succeeds(*shlex.split(line)[1:])


@pytest.mark.parametrize(("index", "target", "wrong"), [(0, "target", 0), (1, "signs", -1)])
def test_the_own_losses_train(index, target, wrong, folder):
    exec(blocks("python", PAGES["losses"])[index], names := {})
    with np.load("train.npz") as data:
        arrays = {"image": data["image"], target: np.where(np.eye(10)[data["target"]], 1, wrong)}
    first, second = ad.fit(names["step"], arrays, epochs=2).epochs
    assert second.loss < first.loss


def test_every_name_is_documented(step, data, tmp_path):
    document = succeeds("fit", step, "--data", data, "-o", tmp_path / "out", "--json").json
    names = [*LOSSES, *OPTIMIZERS, *SLOTS, *document, *document["epochs"][0]]
    assert [name for name in names if not re.search(rf"[`.]{name}[` ]", MANUAL)] == []
