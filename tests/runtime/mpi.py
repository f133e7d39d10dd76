"""Launching two ranks."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig

from tests.support.command import Outcome
from tests.support.models import ROOT


def find_mpiexec():
    """None unless mpi4py is there too. PyPI's MPI installs beside Python, which need not be on PATH."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    return importlib.util.find_spec("mpi4py") and shutil.which("mpiexec", path=path)


def python_on_ranks(count, code, *arguments):
    command = [find_mpiexec(), "-n", str(count), sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as launcher:
        try:
            out, err = launcher.communicate(timeout=240)
        finally:
            launcher.terminate()  # It passes this on, whereas a kill would orphan its ranks.
    return Outcome(launcher.returncode, out, err)


def on_two_ranks(*arguments, setup=""):
    return python_on_ranks(2, f"{setup}\nfrom onnx_autodiff.cli.main import main; main()", *arguments)
