"""Rewriting a step for this machine as it is loaded. Its file stays as it is."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.backends.blocked import block_convolutions
from onnx_autodiff.backends.loading import load_consuming, spare_memory_if_adapted
from onnx_autodiff.backends.native.operators import with_kernels
from onnx_autodiff.backends.session import Runtime, Session
from onnx_autodiff.backends.update import Update
from onnx_autodiff.prepare.pipeline import add_facts


def load_tailored(model: ir.Model, runtime: Runtime, update: Update | None = None) -> tuple[Session, set[str]]:
    """It consumes `model`. Also returns the kinds of work that were compiled."""
    spare_memory_if_adapted(model)
    add_facts(model)
    given = [kernel] if update and (kernel := update.kernel()) else []
    with with_kernels(model, given, runtime.most_threads) as (kinds, libraries):
        block_convolutions(model)
        return load_consuming(model, replace(runtime, custom_ops=(*runtime.custom_ops, *libraries))), kinds
