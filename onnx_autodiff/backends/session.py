"""The one place where a model runs on onnxruntime."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from onnx_autodiff.backends.failures import Overrun, RunError, plain_message
from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.errors import UsageError

Buffers = Mapping[str, ort.OrtValue]
Places = Mapping[str, ort.OrtDevice | None]  # None is main memory.

_Loaded = TypeVar("_Loaded")

_MAIN_MEMORY = ort.OrtDevice.make("cpu", 0)
_FATAL_ONLY = 4  # Errors come back as exceptions, so logging them would say everything twice.
_OUT_OF_MEMORY = "is smaller than requested bytes"
_MAX_FOLDED = str(1 << 24)  # In bytes. The optimizer also folds in branches that never run.


@dataclass(frozen=True)
class Setting:
    """0 threads leave the number to onnxruntime. A session that `stays` runs step after step."""

    optimize: bool
    threads: int
    stays: bool = False

    def __str__(self) -> str:
        return f"graph optimizer {'on' if self.optimize else 'off'}, {self.threads} thread{'s' * (self.threads > 1)}"


PLAIN, TUNED = Setting(optimize=False, threads=1), Setting(optimize=True, threads=4)


@dataclass(frozen=True)
class Runtime:
    provider: Provider = field(default_factory=Provider)
    custom_ops: tuple[Path, ...] = ()
    threads: int | None = None  # For a session that stays

    def __post_init__(self) -> None:
        self.options(PLAIN)

    @property
    def most_threads(self) -> int:
        return self.threads or os.cpu_count() or 1

    def options(self, setting: Setting) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = setting.threads
        if setting.stays:
            options.add_session_config_entry("session.force_spinning_stop", "1")  # Another session may run next.
            options.enable_mem_pattern = False  # Its block would come on top of the arena that the first step grew.
            options.enable_mem_reuse = False  # That holds a buffer until the next value of its size, however late.
        else:
            # Many such sessions are alive at once. An idle one must hold neither memory nor a core.
            options.enable_cpu_mem_arena = False
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", _MAX_FOLDED)
        if not self.provider.is_cpu:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not setting.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(str(library.absolute()))
            except Exception as error:
                raise UsageError(f"--custom-ops: cannot load {library}: {plain_message(error)}.") from error
        return options

    def preferring_cpu(self, load: Callable[[Runtime], _Loaded]) -> _Loaded:
        """On the provider only if the CPU lacks a kernel."""
        if not self.provider.is_cpu:
            with contextlib.suppress(RunError):
                return load(replace(self, provider=Provider()))
        return load(self)


class Session:
    """onnxruntime's exceptions share no base class, so this turns each into one of ours."""

    def __init__(self, model: Path | bytes, runtime: Runtime, options: ort.SessionOptions | None = None) -> None:
        options, self._provider = options or runtime.options(PLAIN), runtime.provider
        try:
            self._session = self._provider.session(model, options)
        except Exception as error:
            raise RunError(plain_message(error)) from error
        # onnxruntime lists the providers that it was built with, and runs on the CPU if one of them cannot start.
        if self._provider.name not in self._session.get_providers():
            raise UsageError(
                f"--provider: {self._provider.name} did not start, so the model would run on the CPU. "
                "Check its driver and libraries, or leave the option out."
            )
        self._inputs = {x.name for x in (*self._session.get_inputs(), *self._session.get_overridable_initializers())}
        self._outputs = [output.name for output in self._session.get_outputs()]

    def outputs_on_device(self) -> dict[str, ort.OrtMemoryInfo]:
        """The memory of each output that is computed outside main memory."""
        memories = zip(self._outputs, self._session.get_output_memory_infos())
        own = ort.OrtDeviceMemoryType.DEFAULT
        return {name: memory for name, memory in memories if memory.name != "Cpu" and memory.device_mem_type == own}

    def tensor_outputs(self) -> dict[str, tuple[ir.TensorType, ir.Shape | None]]:
        """As onnxruntime infers them. It gives no sizes both for a scalar and for an unknown rank."""
        return {
            output.name: (
                ir.TensorType(ir.DataType[output.type[len("tensor(") : -1].upper()]),
                ir.Shape([size if isinstance(size, int) else None for size in output.shape]) if output.shape else None,
            )
            for output in self._session.get_outputs()
            if output.type.startswith("tensor(")
        }

    def require_provider(self) -> None:
        """onnxruntime gives the CPU each node that the provider lacks, and that may be all."""
        name = self._provider.name
        if self._provider.is_cpu or self.outputs_on_device():  # onnxruntime 1.24 does not list a plugin's nodes.
            return
        if all(part.ep_name != name for part in self._session.get_provider_graph_assignment_info()):
            raise UsageError(
                f"--provider: {name} takes none of this model's nodes, so all would run on the CPU. Leave it out."
            )

    def run(self, feeds: Mapping[str, Any], options: ort.RunOptions | None = None) -> dict[str, Any]:
        try:
            return dict(zip(self._outputs, self._session.run(None, feeds, options)))
        except Exception as error:
            raise RunError(plain_message(error)) from error

    def run_within(self, seconds: float, feeds: Mapping[str, Any]) -> dict[str, Any]:
        options = ort.RunOptions()
        alarm = threading.Timer(min(seconds, threading.TIMEOUT_MAX), setattr, (options, "terminate", True))
        alarm.start()
        try:
            return self.run(feeds, options)
        except RunError as error:
            if options.terminate or _OUT_OF_MEMORY in str(error.__cause__):
                raise Overrun(options.terminate) from error
            raise
        finally:
            alarm.cancel()

    def bind(self, inputs: Buffers, outputs: Buffers, allocated: Places | None = None) -> ort.IOBinding:
        """Inputs that the model does not take are left out. The outputs that the run allocates come first."""
        binding = self._session.io_binding()
        try:
            for name in self._inputs.intersection(inputs):
                binding.bind_ortvalue_input(name, inputs[name])
            self.bind_outputs(binding, outputs, allocated or {})
        except Exception as error:
            raise UsageError(f"{self._provider.name} cannot hold the state: {plain_message(error)}.") from error
        return binding

    def bind_outputs(self, binding: ort.IOBinding, outputs: Buffers, allocated: Places) -> None:
        for name, memory in allocated.items():  # The public method knows only some vendors.
            binding._iobinding.bind_output(name, (memory or _MAIN_MEMORY)._get_c_device())
        for name, buffer in outputs.items():
            binding.bind_ortvalue_output(name, buffer)

    def run_bound(self, binding: ort.IOBinding, feeds: Mapping[str, NDArray[Any]]) -> None:
        try:
            for name in self._inputs.intersection(feeds):
                binding.bind_cpu_input(name, feeds[name])
            if not self._provider.is_cpu:
                binding.synchronize_inputs()  # Their copies may still be under way.
            self._session.run_with_iobinding(binding)
        except Exception as error:
            shapes = ", ".join(f"{name}{list(array.shape)}" for name, array in feeds.items() if array.ndim)
            remedy = "Check the data" + ", or try another --provider or --target" * (not self._provider.is_cpu)
            raise UsageError(f"the model cannot run on {shapes}: {plain_message(error)}. {remedy}.") from error

    def fetch(self, names: Iterable[str], inputs: Buffers, feeds: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """These outputs, in new arrays."""
        binding = self.bind(inputs, {}, dict.fromkeys(names))
        self.run_bound(binding, feeds)
        return list(binding.copy_outputs_to_cpu())


def view(array: NDArray[Any]) -> ort.OrtValue:
    """A buffer that shares the memory of `array`, and keeps it alive."""
    return ort.OrtValue.ortvalue_from_numpy(array)
