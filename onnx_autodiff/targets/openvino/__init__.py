"""The target for OpenVINO, which needs every rank and every axis before it runs."""

from __future__ import annotations

from dataclasses import replace

from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.primitives.broadcast import sum_over_fixed_axes
from onnx_autodiff.targets import onnxruntime
from onnx_autodiff.targets.onnxruntime.scans import scan_where_possible
from onnx_autodiff.targets.target import Only

_DEFAULT = onnxruntime.TARGET

TARGET = replace(
    _DEFAULT,
    title="OpenVINO",
    forms={**_DEFAULT.forms, f"{PRIVATE_DOMAIN}.SumTo": [sum_over_fixed_axes]},
    # Its Scan cannot read an outer value.
    after=[step for step in _DEFAULT.after if not (isinstance(step, Only) and step.run is scan_where_possible)],
    backend="openvino",
)
