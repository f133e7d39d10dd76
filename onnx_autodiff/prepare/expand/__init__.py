"""Rare and fused operators, spelled out in common ones so that they need no rule of their own."""

from onnx_autodiff.prepare.expand import (  # noqa: F401
    attention,
    classical,
    diffusion,
    experts,
    fused,
    fused_attention,
    fused_norms,
    grouped_attention,
    kernels,
    losses,
    packed,
    quantizers,
    recurrent,
    sampling,
    scans,
    signals,
)
