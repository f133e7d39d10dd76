import runpy

import pytest

from onnx_autodiff.backends.native import compiler
from onnx_autodiff.backends.native.kernel import IS_TUNED
from tests.runtime.problems import labelled, with_modes, write_data, write_step
from tests.runtime.tailored import VECTORS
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


@pytest.fixture(params=VECTORS)
def vectors(request, monkeypatch):
    """Kernels are compiled as for a processor with these."""
    if request.param != "widest":
        if not IS_TUNED:
            pytest.skip("it is not an x86 processor")
        level, lanes = {"without AVX-512": (3, 8), "without AVX": (2, 4)}[request.param]
        monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, f"-march=x86_64_v{level}"))
        with compiler.compiled(f'#include "operators.c"\n#include "vectors.c"\n_Static_assert(LANES == {lanes}, "");'):
            pass
