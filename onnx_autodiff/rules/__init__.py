"""The derivative of each operator, one file for each family."""

from onnx_autodiff.rules import activations, conv, elementwise, flat, index, linalg, norm, pool, reduce, shape  # noqa: F401
