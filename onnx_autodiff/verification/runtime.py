"""Running models on stock onnxruntime."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from onnx_autodiff.errors import UsageError
from onnx_autodiff.verification.budget import Budget
from onnx_autodiff.verification.values import Datum

CPU = "CPUExecutionProvider"

_FATAL_ONLY = 4  # Errors come back as exceptions, so logging them would say everything twice.
_OUT_OF_MEMORY = "is smaller than requested bytes"
_MAX_FOLDED_BYTES = 1 << 24  # The optimizer also folds in branches that never run.


class RunError(Exception):
    """A model cannot be loaded, or cannot be run on these inputs."""


@dataclass(frozen=True)
class Setting:
    optimize: bool
    threads: int

    def __str__(self) -> str:
        return f"graph optimizer {'on' if self.optimize else 'off'}, {self.threads} thread{'s' * (self.threads > 1)}"


PLAIN, TUNED = Setting(optimize=False, threads=1), Setting(optimize=True, threads=4)


@dataclass(frozen=True)
class Runtime:
    provider: str = CPU
    custom_ops: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        if self.provider not in (available := ort.get_available_providers()):
            raise UsageError(f"--provider: this onnxruntime has no {self.provider}. It has {', '.join(available)}.")
        self.options(PLAIN)

    def options(self, setting: Setting) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = setting.threads
        # Many sessions are alive at once. An idle one must hold neither memory nor a core.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "optimization.constant_folding_max_output_size_in_bytes", str(_MAX_FOLDED_BYTES)
        )
        if not setting.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(str(library.absolute()))
            except Exception as error:
                raise UsageError(f"--custom-ops: cannot load {library}: {plain_message(error)}.") from error
        return options


class Session:
    """onnxruntime's exceptions share no base class, so this turns each into a `RunError`."""

    def __init__(self, model: Path | bytes, runtime: Runtime, setting: Setting = PLAIN) -> None:
        self._load(model, runtime, runtime.options(setting))

    def _load(self, model: Path | bytes, runtime: Runtime, options: ort.SessionOptions) -> None:
        self._run_options = ort.RunOptions()
        try:
            self._session = ort.InferenceSession(model, options, [runtime.provider], enable_fallback=False)
        except Exception as error:
            raise RunError(plain_message(error)) from error
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Datum]) -> dict[str, Datum]:
        try:
            return dict(zip(self._outputs, self._session.run(None, feeds, self._run_options)))
        except Exception as error:
            raise RunError(plain_message(error)) from error


class BoundedSession(Session):
    """Any inputs run here first, since only a run tells how much memory and time the model asks for."""

    def __init__(self, model: Path, runtime: Runtime, budget: Budget) -> None:
        self._budget, options = budget, runtime.options(PLAIN)
        options.enable_mem_pattern = False  # A second run would ask for all its memory in one more piece.
        options.add_session_config_entry("session.use_env_allocators", "1")
        # Only the shared allocator takes a limit. A session keeps the one that it started with.
        _share_allocator({"max_mem": budget.bytes})
        try:
            self._load(model, runtime, options)
        finally:
            _share_allocator({})

    def run(self, feeds: Mapping[str, Datum]) -> dict[str, Datum]:
        seconds = min(self._budget.seconds, threading.TIMEOUT_MAX)
        alarm = threading.Timer(seconds, setattr, (self._run_options, "terminate", True))
        alarm.start()
        try:
            return super().run(feeds)
        except RunError as error:
            if self._run_options.terminate or _OUT_OF_MEMORY in str(error.__cause__):
                raise self._budget.exceeded(in_time=self._run_options.terminate) from error
            raise
        finally:
            alarm.cancel()


def _share_allocator(limits: dict[str, int]) -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg(limits))


@dataclass(frozen=True)
class ModelFile:
    path: Path
    runtime: Runtime

    def run(self, feeds: dict[str, Datum], setting: Setting, budget: Budget | None = None) -> dict[str, Datum]:
        """In a fresh session, so that random nodes start from their seeds."""
        try:
            if budget is not None and setting == PLAIN:
                return BoundedSession(self.path, self.runtime, budget).run(feeds)
            return Session(self.path, self.runtime, setting).run(feeds)
        except RunError as error:
            raise RunError(f"{error} ({setting})") from error


def plain_message(error: Exception) -> str:
    """The message without its status code, scratch path and C++ source locations."""
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(?:cc|h):\d+ (?:.*?\) (?:const )?)?"
    return " ".join(re.sub(noise, "", str(error)).split())[:400].rstrip(".")
