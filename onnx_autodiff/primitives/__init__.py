"""Private linear operations that rules are written with. They become standard operators after all differentiation.

Each has one general lowering and may have faster ones for known shapes, so that speed never complicates a rule.
"""

from onnx_autodiff.primitives import broadcast, contract, conv, scatter, stop  # noqa: F401
