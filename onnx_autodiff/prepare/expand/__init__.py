"""Rare and fused operators, spelled out in common ones so that they need no rule of their own."""

from onnx_autodiff.prepare.expand import losses  # noqa: F401
