"""Building from a copy, so that the checkout stays clean."""

import shutil
import subprocess

from tests.support.models import ROOT

HOMES = {"onnx_autodiff": "onnx_autodiff", "cli": "onnx_autodiff/cli"}


def call(*arguments, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(copy):
    for folder in HOMES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy
