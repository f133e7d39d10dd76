"""Matrix products and Transposes. A product reads and writes in any order of axes, so most Transposes vanish."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.native.formulas import literal
from onnx_autodiff.backends.native.kernel import IS_TUNED, Kernel, is_small
from onnx_autodiff.backends.native.strides import PRODUCTS, View, is_plain, order, untransposed
from onnx_autodiff.emit.call import Call
from onnx_autodiff.graph.attributes import permutation
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import behind, made_by, only_reader, operator_name
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.graph.traits import DEQUANTIZERS, REARRANGING
from onnx_autodiff.shapes.facts import facts_of

_OF_IMAGES = ([0, 2, 3, 1], [0, 3, 1, 2])  # onnxruntime fuses such a Transpose into a frozen convolution.


def product(n: Call) -> Kernel | None:
    if operator_name(n.node) not in PRODUCTS or not IS_TUNED:
        return None
    a, b, *addends = (x.value for x in n.inputs)
    y = n.output.value
    if not all(map(is_plain, (a, b, *addends, y))) or min(facts_of(x).rank or 0 for x in (a, b)) < 2:
        return None
    # onnxruntime packs a constant only once, and has kernels of its own for a quantized factor and for a vector.
    is_constant = stored_tensor(right := behind(b, REARRANGING)) is not None and not right.is_graph_input()
    is_quantized = any(made_by(behind(x, REARRANGING), *DEQUANTIZERS) for x in (a, b))
    if is_constant or is_quantized or 1 in (n.output.shape or ())[-2:] or n.float("beta", 1) != 1:
        return None
    factors = [_factor(n, a, "transA"), _factor(n, b, "transB")]
    nodes, result = [n.node], View.of(y)
    if not addends and (reader := only_reader(y)):
        if (addend := _addend(reader, y)) is not None:
            nodes, addends = [n.node, reader], [addend]
        elif written := _as_transposed(reader):
            nodes, result = [n.node, reader], written
    orders = [view.axes for view in (result, *factors)] + [View.of(addends[0]).axes if addends else ()]
    call = f"product(call, {literal(n.float('alpha', 1))}, {', '.join(map(order, orders))})"
    return Kernel.calling("products", nodes, [*(view.value for view in factors), *addends], call)


def transpose(n: Call) -> Kernel | None:
    if operator_name(n.node) != "Transpose":
        return None
    x, y, perm = n.inputs[0].value, n.output.value, permutation(n.node, n.output.rank or 0)
    if not (is_plain(x) and is_plain(y)) or is_small(y) or (not is_ours(n.node) and perm in _OF_IMAGES):
        return None
    view = untransposed(x, n.node.graph).permuted(perm)
    call = f"transpose(call, {order(View.of(y).axes)}, {order(view.axes)})"
    return Kernel.calling("transposes", [n.node], [view.value], call)


def _factor(n: Call, value: ir.Value, flag: str) -> View:
    view = untransposed(value, n.node.graph)
    view = view if view.has_contiguous_matrices else View.of(value)
    return view.permuted([1, 0]) if n.int(flag, 0) else view


def _addend(reader: ir.Node, y: ir.Value) -> ir.Value | None:
    """What `reader` adds to `y`, if that keeps its shape. Of two products, the first operand takes the sum."""
    if operator_name(reader) != "Add" or (other := reader.inputs[reader.inputs[0] is y]) is None:
        return None
    is_left_to_other = other is reader.inputs[0] and made_by(other, *PRODUCTS)
    fits = is_plain(other) and facts_of(reader.outputs[0]).shape == facts_of(y).shape
    return other if fits and not is_left_to_other else None


def _as_transposed(reader: ir.Node) -> View | None:
    if operator_name(reader) != "Transpose" or not is_plain(y := reader.outputs[0]):
        return None
    view = View(y, np.argsort(permutation(reader, facts_of(y).rank or 0)).tolist())
    return view if view.has_contiguous_matrices else None
