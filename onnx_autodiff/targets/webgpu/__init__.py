"""The target for WebGPU."""

from __future__ import annotations

from dataclasses import replace

from onnx_autodiff.targets import onnxruntime

TARGET = replace(onnxruntime.TARGET, title="WebGPU", provider="WebGpuExecutionProvider")
