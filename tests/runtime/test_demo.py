"""`make demo` fine-tunes the published MiniLM, with the commands that the manual shows."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import onnx_autodiff as ad
from tests.support.command import succeeds
from tests.support.models import ROOT, op_types


def commands(text):
    return [shlex.split(line) for line in text.replace("\\\n", "").replace("$(BIN)/", "").splitlines()]


DEMO = commands(re.search(r"^demo:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1])


@pytest.mark.parametrize("page", ["README.md", "docs/finetune.md"])
def test_the_manual_shows_the_commands_of_the_demo(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert DEMO in map(commands, re.findall(r"```sh\n(.*?)```", text, re.DOTALL))


@pytest.fixture
def sentences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "docstrings.py")["write"](tmp_path / "build" / "demo", limit=20)


@pytest.mark.network
def test_the_demo_learns(sentences):
    _, finetune, evaluate = DEMO
    succeeds(*finetune[1:], "--epochs=2")
    assert succeeds(*evaluate[1:], "--json").json["metrics"]["accuracy"] > 0.5


@pytest.mark.network
def test_the_published_int8_file_comes_back_as_int8(sentences, tmp_path):
    name, file = "Xenova/all-MiniLM-L6-v2", "model_quantized.onnx"
    tuned = ad.finetune(name, "build/demo/train.csv", file=file, output="tuned", epochs=1)
    source = Path(hf_hub_download(name, f"onnx/{file}"))
    assert tuned.files[0].stat().st_size == pytest.approx(source.stat().st_size, rel=0.005)
    assert op_types(tuned.files[0]).count("MatMulInteger") == op_types(source).count("MatMulInteger") > 0
    assert ad.evaluate("tuned", "build/demo/test.csv").metrics["accuracy"] > 0.5
