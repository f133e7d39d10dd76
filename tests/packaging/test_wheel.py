"""The built wheel, installed outside the checkout. An editable install would hide whatever it lacks."""

import os
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.packaging.checkout import HOMES, call, copy_checkout
from tests.support.models import EXAMPLES, ROOT

pytestmark = pytest.mark.network


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = copy_checkout(tmp_path_factory.mktemp("wheel"))
    call(sys.executable, "-m", "build", "--wheel", copy)
    (built,) = (copy / "dist").iterdir()
    return built


def test_the_wheel_holds_every_module_and_nothing_else(wheel):
    modules = {
        f"{home}/{file.relative_to(ROOT / folder).as_posix()}"
        for folder, home in HOMES.items()
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".c")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == {
            *modules,
            "onnx_autodiff/py.typed",
        }


def test_the_installed_command_differentiates_and_verifies(wheel, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    python, program = (Path(paths["scripts"], name) for name in ("python", "onnx-autodiff"))
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    # The dependencies are borrowed. Python reads no .pth file there, so the editable install stays out of sight.
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(entry for entry in sys.path if "-packages" in entry))
    shutil.copy(EXAMPLES / "transformer.onnx", tmp_path / "m.onnx")
    assert str(home) in call(python, "-c", "import onnx_autodiff; print(onnx_autodiff.__file__)", cwd=tmp_path)
    assert "Wrote" in call(program, "grad", "m.onnx", cwd=tmp_path)
    assert call(program, "verify", "m.onnx", "m.grad.onnx", cwd=tmp_path).startswith("PASS")
