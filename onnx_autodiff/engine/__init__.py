"""Reverse and forward mode over graphs. What each operator means comes from the rule table."""

from onnx_autodiff.engine import branch, call, loop  # noqa: F401
