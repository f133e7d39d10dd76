"""The package beside the oldest onnxruntime that it allows, another build of it, or none."""

import json
import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from onnx_autodiff.backends import OLDEST_ONNXRUNTIME
from tests.packaging.checkout import call, copy_checkout
from tests.support.command import assert_refuses, in_process_of_its_own
from tests.support.models import EXAMPLES, ROOT

FLOOR = ".".join(map(str, OLDEST_ONNXRUNTIME))


@pytest.mark.network
@pytest.mark.parametrize(
    ("release", "tests"),
    [
        (f"{FLOOR}.1", ["runtime/test_fit.py", "runtime/test_checkpoints.py", "verification/test_command.py"]),
        (f"{FLOOR}.4", ["runtime/test_devices.py"]),  # The first that takes the WebGPU plugin
    ],
)
def test_our_tests_pass_on_the_oldest_onnxruntime_and_numpy(release, tests, tmp_path):
    pins = f"onnxruntime=={release}", "numpy==2.0.*" if sys.version_info < (3, 13) else "numpy"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path, *pins)
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    there = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": paths}}
    assert call(sys.executable, "-c", "import onnxruntime; print(onnxruntime.__version__)", **there).strip() == release
    files = (ROOT / "tests" / name for name in tests)
    call(sys.executable, "-m", "pytest", "-q", "-m", "not network and not exhaustive", *files, **there)


@pytest.mark.network
@pytest.mark.parametrize("installed", [None, "onnxruntime_gpu"])
def test_pip_adds_onnxruntime_only_where_there_is_no_other_build(installed, tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    if installed:
        (record := Path(paths["platlib"], f"{installed}-1.24.4.dist-info")).mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {installed}\nVersion: 1.24.4\n")
        (record / "RECORD").write_text("onnxruntime/__init__.py,,\n")
    pip = sys.executable, "-m", "pip", "--python", Path(paths["scripts"], "python")
    plan = call(*pip, "install", "--dry-run", "--no-deps", "--quiet", "--report=-", copy_checkout(tmp_path / "copy"))
    (ours,) = json.loads(plan)["install"]
    required = [entry for entry in ours["metadata"]["requires_dist"] if "extra ==" not in entry]
    assert "onnx>=1.24" in required
    assert [entry for entry in required if "onnxruntime" in entry] == ([] if installed else [f"onnxruntime>={FLOOR}"])


@pytest.mark.parametrize(
    ("module", "message"),
    [("None", "cannot be imported"), ("types.SimpleNamespace(__version__='1.23.2')", "newer onnxruntime than 1.23.2")],
)
def test_only_running_a_model_needs_onnxruntime(module, message, tmp_path):
    def how(*arguments):
        return in_process_of_its_own(*arguments, setup=f"import sys, types; sys.modules['onnxruntime'] = {module}")

    assert how("grad", EXAMPLES / "mlp.onnx", "-o", tmp_path / "g.onnx").code == 0
    error = assert_refuses(tmp_path, message, "verify", EXAMPLES / "mlp.onnx", how=how)
    assert f"pip install 'onnxruntime>={FLOOR}'" in error
