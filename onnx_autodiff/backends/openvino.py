"""Running a model on OpenVINO. Only the helper process imports it, so that a crash is a finding like any other."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx_autodiff.backends.failures import Overrun, RunError, plain_message
from onnx_autodiff.errors import UsageError

# Left to itself, it takes bfloat16 on processors that have it, and quantizes what meets a quantized weight.
_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_MILLISECONDS_BETWEEN_LOOKS = 100


def require() -> None:
    if importlib.util.find_spec("openvino") is None:
        raise UsageError(
            "a model for OpenVINO is verified on OpenVINO, which is not installed. Run `pip install openvino`, or "
            "check it on onnxruntime alone with `verify --provider CPUExecutionProvider`."
        )


class Session:
    def __init__(self, model: Path) -> None:
        # Importing openvino imports its converter, which reports that over the network.
        blocked: dict[str, Any] = dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"])
        sys.modules.update(blocked)
        try:
            self._model = importlib.import_module("openvino").Core().compile_model(model, "CPU", _FLOAT32)
        except Exception as error:
            raise RunError(plain_message(error)) from error

    def run_within(self, seconds: float, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """OpenVINO drops the inputs that nothing reads, and makes a constant of each that has a default."""
        deadline = time.monotonic() + seconds
        try:
            request = self._model.create_infer_request()
            request.start_async({port: feeds[n] for port in self._model.inputs for n in port.names & feeds.keys()})
            while not (is_done := request.wait_for(_MILLISECONDS_BETWEEN_LOOKS)) and time.monotonic() < deadline:
                pass
            if is_done:
                return {name: array for port, array in request.results.items() for name in port.names}
            request.cancel()
        except Exception as error:
            raise RunError(plain_message(error)) from error
        raise Overrun(in_time=True)
