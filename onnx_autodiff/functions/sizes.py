"""The shapes that a function gives for inputs of known shapes, for a framework that must know them in advance."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.functions.differentiable import Arrays, Differentiable
from onnx_autodiff.graph.scopes import all_nodes, downstream, name_of, walk
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.graph.traits import SHAPE_READERS
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.shapes.facts import facts_of

_SIZED_BY_NUMBERS = ("If", "Loop", "NonZero", "Compress", "Unique", "NonMaxSuppression")
# By operator, the first of the inputs that tell the size of its result
_SIZED_BY_SETTINGS = {
    **dict.fromkeys(("Reshape", "Expand", "Slice", "Tile", "Pad", "TopK", "Resize", "OneHot", "Split"), 1),
    **dict.fromkeys(("Range", "ConstantOfShape"), 0),
}


def has_steady_sizes(model: ir.Model) -> bool:
    """Whether the shapes of its inputs decide those of all its values."""
    fed = downstream(model.graph.inputs, (node for node in walk(model.graph) if node.op_type not in SHAPE_READERS))
    return not model.functions and not any(
        node.op_type in _SIZED_BY_NUMBERS or not fed.isdisjoint(node.inputs[_SIZED_BY_SETTINGS.get(node.op_type, 99) :])
        for node in all_nodes(model)
    )


def stand_ins(like: Arrays) -> dict[str, Array]:
    """Numbers that most models take, in those shapes and types."""
    rng = np.random.default_rng(0)
    return {name: np.asarray(rng.random(x.shape) * (x.dtype.kind == "f"), x.dtype) for name, x in like.items()}


def result_shapes(function: Differentiable, like: Arrays) -> Mapping[str, tuple[tuple[int, ...], np.dtype]]:
    """By inference where that is enough, and otherwise by a run on stand-ins."""
    sizes = [f"{name}:{','.join(map(str, x.shape))}" for name, x in like.items()]
    facts = {name_of(y): facts_of(y) for y in prepared_copy(function.model, (), sizes).graph.outputs}
    known = {name: (shape, own.dtype.numpy()) for name, own in facts.items() if (shape := own.static_shape) is not None}
    if len(known) == len(facts):
        return known
    return {name: (y.shape, y.dtype) for name, y in function.run(stand_ins(like)).items()}
