"""Running a model through PopART, where Graphcore's SDK is installed."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.errors import UsageError


def run(path: Path, feeds: Mapping[str, Any], outputs: list[str], device: str) -> dict[str, Any]:
    popart = require()
    manager = popart.DeviceManager()
    try:
        ipu = manager.acquireAvailableDevice(1) if device == "ipu" else manager.createIpuModelDevice({"numIPUs": 1})
    except Exception as error:
        raise UsageError(f"--device {device}: PopART has no such device: {error}. Try --device ipu-model.") from error
    try:
        flow = popart.DataFlow(1, {name: popart.AnchorReturnType("ALL") for name in outputs})
        session = popart.InferenceSession(str(path), flow, ipu)
        session.prepareDevice()
        results: dict[str, Any] = session.initAnchorArrays()
        session.run(popart.PyStepIO(dict(feeds), results))
    except Exception as error:  # PopART, Poplar and the bindings each have their own types.
        raise RunError(" ".join(str(error).split())[:400]) from error
    return results


def require() -> Any:
    try:
        return importlib.import_module("popart")
    except ImportError as error:
        raise UsageError(
            "--device needs PopART, which cannot be imported. Install Graphcore's Poplar SDK 3.4, and source the "
            "enable.sh of both its poplar and its popart folder. Or leave --device out."
        ) from error
