"""The target for Graphcore's IPUs: what PopART's importer accepts."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_autodiff.errors import Unsupported


def admit(model: ir.Model) -> None:
    raise Unsupported("--target popart is not available yet. Leave the option out.")


def finish(model: ir.Model, sinks: Mapping[ir.Value, ir.Value]) -> None:
    admit(model)
