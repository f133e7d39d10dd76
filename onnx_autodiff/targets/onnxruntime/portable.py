"""Respelling the nodes that are valid ONNX, but that onnxruntime cannot run or gets wrong."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import END, Operator, Tensor, op
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.schemas import written_opset
from onnx_autodiff.graph.scopes import all_nodes, input_of, standard, subgraphs
from onnx_autodiff.graph.traits import COPYING, PICKING, VIEWS
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.shapes.infer import Site
from onnx_autodiff.shapes.standard import ask_onnx
from onnx_autodiff.targets.opsets.layout import pad_every_axis

BFLOAT16, FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT

# onnxruntime can move bfloat16 numbers about, but has next to no arithmetic for them.
_TAKES_BFLOAT16 = {
    *COPYING | VIEWS | PICKING - {"Compress"},
    *("Constant", "Shape", "Size", "Transpose", "Concat", "RandomNormalLike", "RandomUniformLike"),
}


def make_portable(model: ir.Model) -> None:
    nodes = all_nodes(model)

    def added(nodes: list[ir.Node]) -> list[ir.Node]:
        return [node for node in nodes if is_ours(node) and not node.domain]

    for conv in standard(nodes, "Conv"):
        _state_kernel_shape(conv)
    pools = standard(nodes, "MaxPool", "AveragePool", "LpPool")
    resizes, pads = standard(nodes, "Resize"), added(standard(nodes, "Pad"))
    rewrite(model, [node for node in pools if _is_overestimated(node, model)], "grad", _with_true_sizes)
    rewrite(model, pads, "grad", pad_every_axis)  # Its optimizer overlooks `axes` when it moves a Transpose.
    rewrite(model, resizes, "grad", _with_hidden_scales)
    nodes = all_nodes(model) if pools or pads or resizes else nodes
    rewrite(model, [node for node in added(nodes) if _computes_in_bfloat16(node)], "grad", _in_single_precision)


def _state_kernel_shape(conv: ir.Node) -> None:
    """Without it, onnxruntime-web fails on WebGPU once it has fused the node with an activation."""
    if "kernel_shape" not in conv.attributes and (shape := facts_of(input_of(conv, 1)).static_shape):
        conv.attributes.add(ir.AttrInt64s("kernel_shape", shape[2:]))


def _is_overestimated(pool: ir.Node, model: ir.Model) -> bool:
    """ONNX's inference can count windows that the kernel drops, and a gradient of the true size then fails to load."""
    inferred = ask_onnx(pool, Site(pool, model).given, {"": written_opset(model)})[0]
    pairs = zip((inferred and inferred.shape) or (), facts_of(pool.outputs[0]).shape or ())
    return any(isinstance(theirs, int) and isinstance(ours, int) and theirs > ours for theirs, ours in pairs)


def _with_true_sizes(n: Call) -> list[Tensor]:
    """A Slice that cuts nothing off corrects the inference."""
    results = Operator(n.node.op_type).outputs([y.facts for y in n.outputs], *n.inputs, **n.node.attributes)
    ends = [size if isinstance(size, int) else END for size in n.output.shape or ()]
    return [op.Slice(y, [0] * len(ends), ends) for y in results]


def _with_hidden_scales(n: Call) -> Tensor | None:
    """5 times 1.4 is 7 to the kernel, and 6 to ONNX's inference, which onnxruntime trusts when it folds a Shape."""
    x, scales = n.inputs[0], n.optional(2)
    if not x.shape or scales is None or not scales.numbers:
        return None
    sizes = [x.shape[axis % len(x.shape)] for axis in n.ints("axes", list(range(len(x.shape))))]
    products = [size * scale for size, scale in zip(sizes, scales.numbers) if isinstance(size, int)]
    if all(np.floor(np.float32(product)) == np.floor(product) for product in products):
        return None
    return op.Resize.outputs([n.output.facts], x, n.optional(1), after(scales, x), **n.node.attributes)[0]


def _computes_in_bfloat16(node: ir.Node) -> bool:
    if node.op_type in _TAKES_BFLOAT16:
        return False
    facts = [facts_of(value) for value in (*node.inputs, *node.outputs) if value is not None]
    return BFLOAT16 in [f.dtype for f in facts] and all(f.kind is Kind.TENSOR for f in facts) and not subgraphs(node)


def _in_single_precision(n: Call) -> list[Tensor]:
    inputs = [n.optional(index) for index in range(len(n.node.inputs))]
    attributes: dict[str, object] = dict(n.node.attributes)
    if n.node.op_type == "ConstantOfShape":
        attributes["value"] = n.node.attributes["value"].as_tensor().numpy().astype(FLOAT.numpy())
    results = Operator(n.node.op_type).outputs(
        [y.facts.shaped(y.shape, FLOAT) if y.dtype == BFLOAT16 else y.facts for y in n.outputs],
        *(x.cast(FLOAT) if x is not None and x.dtype == BFLOAT16 else x for x in inputs),
        **attributes,
    )
    return [result.cast(y.dtype) for result, y in zip(results, n.outputs)]
