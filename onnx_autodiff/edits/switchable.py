"""A source whose adapters are optional inputs, so that one loaded model serves many of them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.adapters import Base, Branches
from onnx_autodiff.edits.peft import Factors
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.state import DOWN, UP
from onnx_autodiff.graph.tensors import Array, tensor_of


def make_switchable(source: ir.Model, bases: Mapping[str, Base], factors: Factors) -> dict[str, Array]:
    """Returns what to feed for these `factors`. They hold their own scale, so any rank and alpha fit the model."""
    source.ir_version = max(source.ir_version, 4)  # The first whose inputs with a default are optional
    branches, feeds = Branches(source, 1, "adapter_alpha"), {}
    for name, (down, up) in factors.items():
        values = branches.add(bases[name], {name + DOWN: np.zeros_like(down[:1]), name + UP: np.zeros_like(up[:, :1])})
        for axis, (value, factor) in enumerate(zip(values, (down, up))):
            dtype, sizes = tensor_of(value).dtype, list[int | None](factor.shape)
            sizes[axis] = None
            value.type, value.shape = ir.TensorType(dtype), ir.Shape(sizes)
            source.graph.inputs.append(value)
            feeds[name_of(value)] = np.ascontiguousarray(factor, dtype.numpy())
    return feeds
