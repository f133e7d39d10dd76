"""Convolutions by weights that train, in the blocked layout that onnxruntime itself uses only for constant ones.

The operators are internal to onnxruntime, and the block depends on the processor, so no written file may hold them.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx.parser
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import Runtime, Session
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.scopes import behind, input_of, standard
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.shapes.facts import Facts

_DOMAIN = "com.microsoft.nchwc"
_MOST_CHANNELS = 128  # With more, reordering the weights on each step costs what the layout saves.


def block_convolutions(model: ir.Model) -> None:
    """`model` must have its facts."""
    fed = [node for node in standard(model.graph, "Conv") if stored_tensor(behind(input_of(node, 1))) is None]
    if rewrite(model, fed, "blocked", _blocked):
        model.opset_imports[_DOMAIN] = 1
        make_names_unique(model)


def _blocked(n: Call) -> Tensor | None:
    (x, w, *bias), shape = n.inputs, n.inputs[1].facts.static_shape
    if shape is None or len(shape) != 4 or x.dtype != ir.DataType.FLOAT or n.int("group") != 1 or shape[2:] == (1, 1):
        return None
    filters, channels, *kernel = shape
    if not (block := _block()) or any(size % block or not 0 < size <= _MOST_CHANNELS for size in shape[:2]):
        return None
    blocks = op.Reshape(w, [filters // block, block, channels // block, block, *kernel])
    weight = op.Reshape(op.Transpose(blocks, perm=[0, 2, 4, 5, 3, 1]), list(shape))

    def emit(operator: str, facts: Facts, *inputs: Tensor, **attributes: object) -> Tensor:
        values = [own.value for own in inputs]
        return Tensor(current_builder().emit(operator, values, attributes, domain=_DOMAIN, outputs=[facts])[0])

    y = emit("Conv", n.output.facts, emit("ReorderInput", x.facts, x), weight, *bias, **n.node.attributes)
    return emit("ReorderOutput", n.output.facts, y, channels=filters)


@functools.cache
def _block() -> int | None:
    """The number that a few channels are padded to. None where onnxruntime has no such layout."""
    text = f"""<ir_version: 8, opset_import: ["" : 17, "{_DOMAIN}" : 1]>
        probe (float[1, c, 1, 1] x) => (float[1, ?, 1, 1] y) {{ y = {_DOMAIN}.ReorderInput(x) }}"""
    try:
        session = Session(onnx.parser.parse_model(text).SerializeToString(), Runtime())
        return int(session.run({"x": np.zeros((1, 4, 1, 1), np.float32)})["y"].size)
    except RunError:
        return None
