"""The dependencies. They are not in pyproject.toml, because one of them depends on what is installed already."""

import site
import sys
from importlib.metadata import distributions

from setuptools import setup

DEPENDENCIES = [
    "click>=8.2",
    # onnx imports it. This release takes up to a second for that beside NumPy 2.4, the last for Python 3.11.
    "ml_dtypes!=0.7.0; python_version < '3.12'",
    "numpy>=2.0",
    "onnx>=1.24",
    # graph/edit.py uses private members, so each new minor release needs a test first.
    "onnx-ir>=1.2,<1.3",
    "rich>=13.7",
    "safetensors>=0.5",
]


def has_another_onnxruntime() -> bool:
    """onnxruntime-gpu and its like own the same folder as onnxruntime, which would overwrite them.

    pip hides the installed packages from a build, but runs it on their interpreter, which still knows their folders.
    """
    folders = site.getsitepackages()
    if sys.base_prefix in site.PREFIXES:  # No virtual environment shuts out the user's own folder.
        folders.append(site.getusersitepackages())
    return any(
        "\nonnxruntime/__init__.py," in f"\n{found.read_text('RECORD')}" and found.name != "onnxruntime"
        for found in distributions(path=folders)
    )


setup(install_requires=DEPENDENCIES + ([] if has_another_onnxruntime() else ["onnxruntime>=1.24"]))
