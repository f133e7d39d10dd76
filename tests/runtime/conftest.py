import runpy

import pytest

from tests.runtime.problems import labelled, with_modes, write_data, write_step
from tests.support.command import succeeds
from tests.support.models import ROOT


@pytest.fixture
def step(tmp_path):
    return write_step(tmp_path / "step.onnx")


@pytest.fixture
def modal_step(tmp_path):
    return write_step(tmp_path / "modal.onnx", with_modes())


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data.npz", labelled(50))


@pytest.fixture(scope="session")
def example():
    return runpy.run_path(ROOT / "examples" / "digits.py")


@pytest.fixture(scope="session")
def digits(example, tmp_path_factory):
    """The example's folder, with a step model in it."""
    folder = tmp_path_factory.mktemp("digits")
    example["write"](folder)
    succeeds("grad", folder / "digits.onnx", "--loss=cross-entropy", "--optimizer=adamw", "-o", folder / "step.onnx")
    return folder
