"""Running a model through PopART. Graphcore's SDK needs Python 3.8, so that happens in an interpreter of its own."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.errors import UsageError
from onnx_autodiff.options.declare import PathLike

_SCRIPT = Path(__file__).with_name("popart_script.py")


@dataclass(frozen=True)
class Ipu:
    device: str
    python: Path

    @classmethod
    def found(cls, device: str, python: PathLike | None) -> Ipu:
        """It refuses a device that cannot be had, before any work is done."""
        program = shutil.which(python) if python else shutil.which("python3.8") or sys.executable
        if program is None:
            raise UsageError(f"--sdk-python: {python} is no program. Name the Python that has Graphcore's Poplar SDK.")
        ipu = cls(device, Path(program).absolute())
        try:
            ipu.run(None, {}, [])
        except (RunError, OSError) as error:
            raise UsageError(
                f"--device {device}: {program} cannot open it through PopART: {error}. Install Graphcore's Poplar SDK "
                "3.4, source the enable.sh of both its poplar and its popart folder, and name its Python with "
                "--sdk-python. Without hardware, use --device ipu-model."
            ) from error
        return ipu

    def run(self, model: Path | None, feeds: Mapping[str, Any], outputs: list[str]) -> dict[str, Any]:
        job = {"device": self.device, "model": model and str(model.absolute()), "inputs": [*feeds], "outputs": outputs}
        with tempfile.TemporaryDirectory(prefix="onnx-autodiff-") as scratch:
            np.savez(Path(scratch, "feeds.npz"), *feeds.values())
            Path(scratch, "job.json").write_text(json.dumps(job))
            # Where it lies, the script would take this very file for the SDK's module.
            command = [str(self.python), shutil.copy(_SCRIPT, scratch)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
            if done.returncode or not (results := Path(scratch, "results.npz")).exists():
                last_words = " ".join(done.stderr.split())[-400:].rstrip(".")
                raise RunError(last_words or f"it ended with the code {done.returncode}")
            with np.load(results) as arrays:
                return {name: arrays[f"arr_{index}"] for index, name in enumerate(outputs)}
