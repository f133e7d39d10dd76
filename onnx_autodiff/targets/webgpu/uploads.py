"""Keeping JSEP from uploading into a buffer that queued shaders still use.

It fills a buffer at once, and onnxruntime hands a value the buffer of an earlier one if it knows their shapes to be
equal. So the shape of each value that goes up is hidden.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import shape_of
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.schemas import written_opset
from onnx_autodiff.graph.scopes import CONTROL_FLOW
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import SHAPE_READERS
from onnx_autodiff.shapes.facts import Facts, Kind, facts_of
from onnx_autodiff.targets.kernels.webgpu import JSEP

_UNHARMED = CONTROL_FLOW | SHAPE_READERS | {"Identity", "Dropout", "CastLike"}


def hidden(x: Tensor) -> Tensor:
    """`x`, with sizes that onnxruntime can neither infer nor fold, since they pass through a sequence."""
    sizes = Facts(ir.DataType.INT64, None if x.rank is None else (x.rank,))
    passed = op.SequenceAt.outputs([sizes], op.SequenceConstruct(shape_of(x)), 0)[0]
    return op.Reshape.outputs([x.facts.without_content()], x, passed, allowzero=1)[0]


def give_uploads_own_buffers(model: ir.Model) -> None:
    """A node that falls back reads the device's floats through a hidden shape, which its results inherit."""
    falling, builder = JSEP.gaps(model, written_opset(model)), Builder(model, model.graph)
    for node in falling:
        if node.op_type in _UNHARMED or node.graph is not model.graph:
            continue
        with builder.working_for(node, "device", before=node):
            for index, x in enumerate(node.inputs):
                if x is not None and _is_on_the_device(x, falling):
                    node.replace_input_with(index, hidden(Tensor(x)).value)


def _is_on_the_device(x: ir.Value, falling: dict[ir.Node, str]) -> bool:
    facts, node = facts_of(x), x.producer()
    is_moved = facts.kind is Kind.TENSOR and facts.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and facts.rank != 0
    if node is None:
        return is_moved and x.is_graph_input() and any(reader not in falling for reader in x.consumers())
    return is_moved and stored_tensor(x) is None and (node not in falling or node.op_type == "Identity")
