"""What the commands say for PopART. A stand-in for its Python API tests our side of `--device`, and nothing more."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.cli.main import run
from tests.support.models import EXAMPLES, ROOT, session

MODEL = str(EXAMPLES / "transformer.onnx")
FOR_POPART = ["--target", "popart", "--input-shape", "ids:2,3"]
CAVEAT = "not on PopART or an IPU"


def words(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def test_grad_and_verify_say_how_the_target_is_proved(tmp_path, capsys):
    assert run(["grad", MODEL, "-o", str(tmp_path / "g.onnx"), *FOR_POPART]) == 0
    assert CAVEAT in words(capsys)
    assert run(["verify", MODEL, str(tmp_path / "g.onnx")]) == 0
    assert CAVEAT in words(capsys)


def test_verify_fails_a_model_that_was_written_for_another_target(tmp_path, capsys):
    ad.save(ad.grad(MODEL), tmp_path / "g.onnx")
    assert run(["verify", MODEL, str(tmp_path / "g.onnx"), "--target", "popart"]) == 1
    assert "not ai.onnx 11 alone" in words(capsys)


def test_the_manual_lists_the_operators_that_ops_refuses(capsys):
    assert run(["ops", "--target", "popart", "--json"]) == 0
    table = {row["operator"]: row["status"] for row in json.loads(capsys.readouterr().out)["operators"]}
    assert [table[name] for name in ("Conv", "Einsum", "Shape", "NonZero")] == ["kept", "lowered", "folded", "refused"]
    (row,) = re.findall(r"^\| refused \|(.*)", (ROOT / "docs" / "popart.md").read_text(), re.MULTILINE)
    standard = {name for name, status in table.items() if status == "refused" and "." not in name}
    assert set(re.findall(r"`(\w+)`", row)) == standard


def test_without_the_sdk_device_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "popart", None)
    assert run(["verify", MODEL, *FOR_POPART, "--device", "ipu-model"]) == 2
    assert "Poplar SDK" in words(capsys)
    assert run(["verify", MODEL, "--device", "ipu"]) == 2
    assert "Add --target popart" in words(capsys)


def stand_in(spoil):
    class Session:
        def __init__(self, path, anchors, device):
            self.loaded, self.anchors = session(Path(path)), anchors

        def prepareDevice(self):
            self.shapes = {output.name: output.shape or [1] for output in self.loaded.get_outputs()}

        def initAnchorArrays(self):
            return {name: np.zeros(self.shapes[name], np.float32) for name in self.anchors}

        def run(self, io):
            feeds, results = io
            for name, array in zip(results, self.loaded.run(list(results), feeds)):
                results[name][...] = spoil(array)

    return SimpleNamespace(
        DeviceManager=lambda: SimpleNamespace(createIpuModelDevice=dict),
        DataFlow=lambda batches, anchors: anchors,
        AnchorReturnType=str,
        InferenceSession=Session,
        PyStepIO=lambda *io: io,
    )


def crash(array):
    raise RuntimeError("out of tile memory")


@pytest.mark.parametrize(
    ("spoil", "status", "reason"),
    [(lambda y: y, "pass", ""), (lambda y: 1.01 * y, "fail", "differs"), (crash, "fail", "out of tile memory")],
)
def test_device_compares_with_onnxruntime(monkeypatch, spoil, status, reason):
    monkeypatch.setitem(sys.modules, "popart", stand_in(spoil))
    report = ad.verify(MODEL, target="popart", input_shape=["ids:2,3"], device="ipu-model")
    (check,) = (check for check in report.checks if "ipu-model" in check.name)
    assert report.status == check.status == status
    assert reason in check.reason


def test_on_the_ipu_model():
    pytest.importorskip("popart", reason="needs Graphcore's Poplar SDK")
    ad.verify(MODEL, target="popart", input_shape=["ids:2,3"], device="ipu-model").raise_for_failure()
