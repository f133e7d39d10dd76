"""The C++ example builds, and trains as Python does."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy

import onnx_autodiff as ad
from tests.runtime.needs import require
from tests.runtime.problems import write_step
from tests.support.command import succeeds
from tests.support.models import ROOT

pytestmark = pytest.mark.external

LIBRARIES = ROOT / "build" / "cpp-libraries"


def test_the_example_trains_from_a_compact_state(digits, example, tmp_path):
    require(shutil.which("cmake") and shutil.which("c++") and LIBRARIES.is_dir(), "cmake, c++ and `make install-cpp`")
    build, source, step = tmp_path / "build", digits / "digits.onnx", tmp_path / "step.onnx"
    subprocess.run(["cmake", "-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={LIBRARIES}"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    succeeds("grad", source, "--loss=cross-entropy", "--optimizer=adamw", "--compact-state", "-o", step)
    data, trained = digits / "train.safetensors", tmp_path / "trained.safetensors"

    def train(state):
        return subprocess.run([build / "train", step, tmp_path / state, data, trained], capture_output=True, text=True)

    write_step(tmp_path / "other.onnx")
    assert "another model" in train("other.state.safetensors").stderr and not trained.exists()
    done = train("step.state.safetensors")
    assert done.returncode == 0, done.stderr

    trainer, arrays = ad.Trainer(step, threads=1), safetensors.numpy.load_file(data)
    starts = range(0, len(arrays["target"]), 32)
    losses = [trainer.step({name: x[first : first + 32] for name, x in arrays.items()}, 0.003) for first in starts]
    assert float(re.findall(r"loss (\S+)", done.stdout)[0]) == pytest.approx(np.mean(losses), abs=3e-4)
    assert ad.Trainer(step, trained).state["optimizer.step"] == 3 * len(starts)
    succeeds("export", source, trained, "-o", tmp_path / "trained.onnx")
    assert example["accuracy"](digits, tmp_path / "trained.onnx") >= 0.93
