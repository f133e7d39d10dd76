"""onnxruntime's execution providers, whether they are built in or come as plugins."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import onnxruntime as ort

from onnx_autodiff.backends.failures import plain_message
from onnx_autodiff.errors import UsageError
from onnx_autodiff.options.running import CPU

_ERRORS_ONLY = 3
_PLUGINS = "onnxruntime_ep_"
_CAPTURE = re.compile("graph_?capture|enable_(cuda|hip)_graph", re.I)
_FULL_PRECISION = {"CUDAExecutionProvider": {"use_tf32": "0"}}  # By default its products keep 10 bits of each factor.


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def chosen(cls, name: str, options: Collection[str]) -> Provider:
        """From `--provider` and `--provider-option`. It registers a plugin that has this name."""
        pairs = [option.partition("=") for option in options]
        if malformed := [option for option, (key, sign, _) in zip(options, pairs) if not (key and sign)]:
            raise UsageError(f"--provider-option takes KEY=VALUE, not '{malformed[0]}'.")
        if capturing := [
            key for key, _, value in pairs if _CAPTURE.search(key) and value.lower() not in ("0", "false")
        ]:
            raise UsageError(
                f"--provider-option: {capturing[0]} captures the graph, and so replays old steps. Leave it out."
            )
        if options and name == CPU:
            raise UsageError(f"--provider-option has no effect on {CPU}. Choose another with --provider.")
        if name not in ort.get_available_providers() and not _devices_of(name):
            _register(name)
        return cls(name, tuple((key, value) for key, _, value in pairs))

    @property
    def is_cpu(self) -> bool:
        return self.name == CPU

    def in_full_precision(self) -> Provider:
        """Unless the options ask for less."""
        return replace(self, options=tuple((_FULL_PRECISION.get(self.name, {}) | dict(self.options)).items()))

    def session(self, model: object, options: ort.SessionOptions) -> ort.InferenceSession:
        if self.name in ort.get_available_providers():
            return ort.InferenceSession(model, options, [(self.name, dict(self.options))], enable_fallback=False)
        # onnxruntime 1.24 knows a plugin only by its devices.
        options.add_provider_for_devices(_devices_of(self.name)[:1], dict(self.options))
        return ort.InferenceSession(model, options, enable_fallback=False)


def _devices_of(name: str) -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == name]


def _register(name: str) -> None:
    libraries = _plugin_libraries(name)
    if name not in libraries:
        known = ", ".join(dict.fromkeys([*ort.get_available_providers(), *libraries]))
        remedy = "Install the build of onnxruntime that has it, or its plugin, such as onnxruntime-ep-webgpu"
        raise UsageError(f"--provider: this onnxruntime has no {name}. It has {known}. {remedy}.")
    try:
        _load(libraries[name], name)
    except Exception as error:
        raise UsageError(f"--provider: cannot load the plugin for {name}: {plain_message(error)}.") from error
    if not _devices_of(name):
        raise UsageError(f"--provider: {name} finds no device. Check its driver, or leave the option out.")


@functools.cache
def _load(library: str, name: str) -> None:
    """onnxruntime refuses to do so twice."""
    ort.set_default_logger_severity(_ERRORS_ONLY)  # A plugin warns there of each node that it leaves to the CPU.
    ort.register_execution_provider_library(name, library)


def _plugin_libraries(wanted: str) -> dict[str, str]:
    """By provider. onnxruntime asks of a plugin's package that it has these two functions."""
    namesake = f"onnxruntime_{wanted.removesuffix('ExecutionProvider').lower()}"
    libraries: dict[str, str] = {}
    for module in pkgutil.iter_modules():
        if module.name.startswith(_PLUGINS) or module.name == namesake:
            try:
                plugin = importlib.import_module(module.name)
                libraries |= dict.fromkeys(plugin.get_ep_names(), plugin.get_library_path())
            except Exception as error:  # One broken plugin must not hide the others.
                if module.name.replace(_PLUGINS, "onnxruntime_") == namesake:
                    raise UsageError(f"--provider: cannot load {module.name}: {error}. Install it again.") from error
    return libraries
