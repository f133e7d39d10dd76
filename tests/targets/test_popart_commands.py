"""What the commands say for PopART. A stand-in for its Python API tests our side of `--device`, and nothing more."""

import ast
import json
import os
import re
import sys

import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.cli.main import run
from tests.support.command import assert_refuses
from tests.support.models import EXAMPLES, ROOT, parse, random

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


# It stands for the SDK's module. Like PopART, it looks for external data in the working directory.
STAND_IN = """
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime

assert not any(name.startswith("onnx_autodiff") for name in sys.modules)


class InferenceSession:
    def __init__(self, path, anchors, device):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
        self.loaded, self.anchors = onnxruntime.InferenceSession(open(path, "rb").read(), options), anchors

    def prepareDevice(self):
        self.shapes = {output.name: output.shape or [1] for output in self.loaded.get_outputs()}

    def initAnchorArrays(self):
        return {name: np.zeros(self.shapes[name], np.float32) for name in self.anchors}

    def run(self, io):
        feeds, results = io
        for name, y in zip(results, self.loaded.run(list(results), feeds)):
            results[name][...] = RESULT


DeviceManager = lambda: SimpleNamespace(createIpuModelDevice=dict, acquireAvailableDevice=lambda count: None)
DataFlow, AnchorReturnType, PyStepIO = lambda batches, anchors: anchors, str, lambda *io: io
"""


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    """Enables a stand-in that only other processes find, and returns the options that use it."""

    def enable(result="y", module=STAND_IN):
        (folder := tmp_path / "sdk").mkdir(exist_ok=True)
        (folder / "popart.py").write_text(module.replace("RESULT", result))
        monkeypatch.setenv("PYTHONPATH", str(folder))
        return {"device": "ipu-model", "sdk_python": sys.executable}

    return enable


def test_without_the_sdk_device_says_what_to_install(sdk, tmp_path):
    verify, python = ("verify", MODEL, *FOR_POPART), ("--sdk-python", sys.executable)
    assert_refuses(tmp_path, "Add --target popart", "verify", MODEL, "--device=ipu")
    assert_refuses(tmp_path, "no effect without --device", *verify, *python)
    assert_refuses(tmp_path, "is no program", *verify, "--device=ipu", "--sdk-python", tmp_path / "absent")
    sdk(module="raise ImportError('libpoplar.so is missing')")
    assert "Poplar SDK" in assert_refuses(tmp_path / "none", "libpoplar.so", *verify, "--device=ipu", *python)
    sdk()
    assert_refuses(tmp_path / "none", "no IPU is free", *verify, "--device=ipu", *python)


@pytest.mark.parametrize(
    ("result", "status", "reason"),
    [
        ("y", "pass", ""),
        ("1.01 * y", "fail", "differs"),
        ("{}['out of tile memory']", "fail", "out of tile memory"),
        ("__import__('os')._exit(9)", "fail", "the code 9"),
    ],
)
def test_device_compares_with_onnxruntime(sdk, result, status, reason):
    report = ad.verify(MODEL, target="popart", input_shape=["ids:2,3"], **sdk(result))
    (check,) = (check for check in report.checks if "ipu-model" in check.name)
    assert report.status == check.status == status
    assert reason in check.reason


def test_the_device_finds_external_data_from_any_folder(sdk, tmp_path):
    source = parse("g (float[2, 32] x) => (float[2, 32] y) { y = MatMul(x, w) }", w=random(32, 32))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True)
    files = ad.save(ad.grad(tmp_path / "m.onnx", target="popart"), tmp_path / "g.onnx")
    assert tmp_path / "g.onnx.data" in files
    ad.verify(tmp_path / "m.onnx", tmp_path / "g.onnx", **sdk()).raise_for_failure()


def test_the_script_is_for_python_3_8():
    tree = ast.parse((ROOT / "onnx_autodiff" / "backends" / "popart_script.py").read_text(), feature_version=(3, 8))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name) for node in imports}
    assert modules - sys.stdlib_module_names == {"numpy", "popart"}


def test_on_the_ipu_model():
    if "POPLAR_SDK_ENABLED" not in os.environ:
        pytest.skip("needs Graphcore's Poplar SDK")
    ad.verify(MODEL, target="popart", input_shape=["ids:2,3"], device="ipu-model").raise_for_failure()
