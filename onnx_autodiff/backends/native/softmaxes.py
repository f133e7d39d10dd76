"""Softmax along the last axis. On Intel's processors, onnxruntime's takes five times as long under a mask."""

from __future__ import annotations

from onnx_autodiff.backends.native.kernel import Kernel, is_small
from onnx_autodiff.backends.native.strides import is_plain
from onnx_autodiff.emit.call import Call
from onnx_autodiff.graph.scopes import operator_name


def softmax(n: Call) -> Kernel | None:
    if operator_name(n.node) != "Softmax":
        return None
    (x,) = n.inputs
    if not (x.rank and is_plain(x.value) and is_plain(n.output.value)) or is_small(x.value):
        return None
    is_last = n.int("axis") % x.rank == x.rank - 1
    return Kernel.calling("softmaxes", [n.node], [x.value], "softmax(call)") if is_last else None
