"""Trying a provider on a model of one node, to learn whether it works and where it keeps tensors."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass

import numpy as np
import onnx.parser
import onnxruntime as ort

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Runtime, Session
from onnx_autodiff.backends.state import Arrays, CpuState, DeviceState, State
from onnx_autodiff.errors import UsageError

_DOUBLING = '<ir_version: 8, opset_import: ["" : 17]> probe (float[1] x) => (float[1] y) { y = Add(x, x) }'
_STEPS = 5  # A provider that records its commands replays them from the third or fourth run.


@dataclass(frozen=True)
class Device:
    memory: ort.OrtDevice | None  # None for main memory
    session: Session  # WebGPU keeps its compiled shaders only while some session lives.


def hold(arrays: Arrays, provider: Provider) -> State:
    """It takes over `arrays`, and may write in them."""
    return CpuState(arrays) if provider.is_cpu else DeviceState(arrays, start(provider).memory)


@functools.cache
def start(provider: Provider) -> Device:
    try:
        session = Session(onnx.parser.parse_model(_DOUBLING).SerializeToString(), Runtime(provider))
    except RunError as error:
        remedy = "Check its driver and its options, or leave --provider out"
        raise UsageError(f"--provider: {provider.name} did not start: {error}. {remedy}.") from error
    # onnxruntime tells a memory's number and vendor, but not its kind. It refuses a wrong one.
    found = session.outputs_on_device().values()
    memories = [ort.OrtDevice.make(kind, m.device_id, m.device_vendor_id) for m in found for kind in ("gpu", "npu")]
    for memory in (*memories, None):
        with contextlib.suppress(UsageError):
            if _takes_steps(session, memory):
                return Device(memory, session)
    raise UsageError(
        f"--provider: {provider.name} does not compute new results from new buffers. "
        "Leave out any --provider-option that captures the graph."
    )


def _takes_steps(session: Session, memory: ort.OrtDevice | None) -> bool:
    state = DeviceState({"x": np.ones(1, np.float32)}, memory)
    run = state.runner(session, {}, {}, {"x": "y"})
    for _ in range(_STEPS):
        run({})
    return bool(state.arrays()["x"] == 2**_STEPS)
