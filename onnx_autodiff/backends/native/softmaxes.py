"""Softmax of scores that may be masked. On Intel's processors, underflow makes onnxruntime's five times slower."""

from __future__ import annotations

from onnx_autodiff.backends.native.kernel import Kernel, is_small
from onnx_autodiff.backends.native.strides import is_plain
from onnx_autodiff.emit.call import Call
from onnx_autodiff.graph.scopes import behind, input_of, made_by, operator_name
from onnx_autodiff.graph.traits import VIEWS


def softmax(n: Call) -> Kernel | None:
    if operator_name(n.node) != "Softmax" or not made_by(behind(input_of(n.node), VIEWS), "Add", "Where"):
        return None
    (x,) = n.inputs
    if not (x.rank and is_plain(x.value) and is_plain(n.output.value)) or is_small(x.value):
        return None
    is_last = n.int("axis") % x.rank == x.rank - 1
    return Kernel.calling("softmaxes", [n.node], [x.value], "softmax(call)") if is_last else None
