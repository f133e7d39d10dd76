"""Showing that the examples of a batch do not mix, by following their axis through a graph. The unknown is refused."""

from onnx_autodiff.independence import indexing, operators  # noqa: F401
