"""ScatterElements that adds, which is the gradient of every lookup. onnxruntime's takes many times as long."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.backends.native.kernel import MOST_AXES, Kernel, is_small
from onnx_autodiff.emit.call import Call
from onnx_autodiff.graph.scopes import operator_name


def scatter_add(n: Call) -> Kernel | None:
    if operator_name(n.node) != "ScatterElements" or n.string("reduction", "none") != "add":
        return None
    x, indices, updates = n.inputs
    if (x.dtype, indices.dtype) != (ir.DataType.FLOAT, ir.DataType.INT64) or is_small(x.value):
        return None
    if not (x.shape and indices.shape and x.rank == indices.rank == updates.rank == n.output.rank):
        return None
    axis = n.int("axis") % len(x.shape)
    if len(x.shape) > MOST_AXES or any(a != b for k, (a, b) in enumerate(zip(x.shape, indices.shape)) if k != axis):
        return None
    source = f"static Status SELF(Call *call) {{ return scatter_add(call, {axis}); }}"
    return Kernel("scatters", [n.node], [t.value for t in n.inputs], n.node.outputs, source)
