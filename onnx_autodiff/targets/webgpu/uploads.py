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
from onnx_autodiff.graph.scopes import CONTROL_FLOW, behind, downstream, made_by
from onnx_autodiff.shapes.facts import Facts, Kind, facts_of
from onnx_autodiff.targets.kernels.fallbacks import harmless_nodes
from onnx_autodiff.targets.kernels.webgpu import JSEP

INT64 = ir.DataType.INT64

_UNHARMED = CONTROL_FLOW | {"Dropout", "Identity"}  # They are removed, or their results do not follow their operands.


def hidden(x: Tensor) -> Tensor:
    """`x`, with sizes that onnxruntime can neither infer nor fold, since they pass through a sequence."""
    sizes = Facts(INT64, None if x.rank is None else (x.rank,))
    passed = op.SequenceAt.outputs([sizes], op.SequenceConstruct(shape_of(x)), 0)[0]
    return op.Reshape.outputs([x.facts.without_content()], x, passed, allowzero=1)[0]


def give_uploads_own_buffers(model: ir.Model) -> None:
    """A node that falls back reads its operands through a hidden shape, which its results inherit."""
    builder, harmless = Builder(model, model.graph), harmless_nodes(model)
    gaps = JSEP.gaps(model, written_opset(model))
    falling, fed = gaps.keys() - harmless, downstream(model.graph.inputs, model.graph)

    def is_on_the_device(x: ir.Value) -> bool:
        if (node := behind(x).producer()) is None:
            return behind(x).is_graph_input() and not falling.issuperset(x.consumers())
        return node not in falling and node not in harmless

    def should_hide(x: ir.Value, node: ir.Node) -> bool:
        """Only where that costs no copy: a float is reshaped on the device, and int64 on the host."""
        facts = facts_of(x)
        if facts.kind is not Kind.TENSOR or facts.rank == 0 or x not in fed:
            return False
        if facts.dtype == INT64:
            return facts.content is None and not _is_hidden(x) and facts_of(node.outputs[0]).dtype != INT64
        return facts.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and node in falling and is_on_the_device(x)

    for node in [node for node in model.graph if node in gaps and node.op_type not in _UNHARMED]:
        with builder.working_for(node, "device", before=node):
            for index, x in enumerate(node.inputs):
                if x is not None and should_hide(x, node):
                    node.replace_input_with(index, hidden(Tensor(x)).value)


def _is_hidden(x: ir.Value) -> bool:
    return (view := made_by(x, "Reshape")) is not None and made_by(view.inputs[1], "SequenceAt") is not None
