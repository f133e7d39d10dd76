"""The target for OpenVINO."""

from __future__ import annotations

from dataclasses import replace

from onnx_autodiff.targets import onnxruntime

TARGET = replace(onnxruntime.TARGET, title="OpenVINO", backend="openvino")
