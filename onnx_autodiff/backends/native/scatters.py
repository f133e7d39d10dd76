"""ScatterElements that adds, which is the gradient of every lookup. onnxruntime's takes many times as long."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.backends.native.kernel import MOST_AXES, Kernel, is_small
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.scopes import behind, input_of, made_by, operator_name
from onnx_autodiff.graph.traits import VIEWS
from onnx_autodiff.shapes.facts import facts_of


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
    fill, chosen = made_by(x.value, "ConstantOfShape"), behind(indices.value, VIEWS)
    sizes = input_of(fill) if fill and _is_zeros(fill) and facts_of(input_of(fill)).rank == 1 else None
    if sizes and x.rank == 1 and _is_of_a_pool(chosen, x):
        inputs, call = [sizes, chosen, updates.value], "unpool(call)"
    else:
        inputs, call = [sizes or x.value, indices.value, updates.value], f"scatter_add(call, {axis}, {bool(sizes):d})"
    return Kernel.calling("scatters", [n.node], inputs, call)


def _is_zeros(fill: ir.Node) -> bool:
    return (tensor := fill.attributes.get_tensor("value")) is None or not tensor.numpy().any()


def _is_of_a_pool(indices: ir.Value, x: Tensor) -> bool:
    """Whether they are a MaxPool's, and `x` has as many elements as its image."""
    pool = made_by(indices, "MaxPool")
    image = pool and facts_of(input_of(pool)).shape
    return bool(image and facts_of(indices).rank == len(image) <= MOST_AXES and x.shape == (math.prod(image),))
