"""Keeping OpenVINO from confusing a square weight with its transpose.

It repacks a constant factor once for each address and shape, so a backward product would get the forward one's copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_autodiff.emit.control import placeholder
from onnx_autodiff.graph.edit import graph_of
from onnx_autodiff.graph.marks import ORIGIN, SPARE_COPY, is_ours, origin_of
from onnx_autodiff.graph.scopes import all_nodes, graphs_in, input_of, operator_name, standard
from onnx_autodiff.graph.traits import CASTS, DEQUANTIZERS, VIEWS
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.shapes.facts import facts_of

_PRODUCTS = frozenset(["MatMul", "Gemm", "Conv", "ConvTranspose"])
_KEEP_THE_ADDRESS = VIEWS | CASTS | DEQUANTIZERS | {"Transpose"}

_View = tuple[ir.Value, bool]  # Of a weight, and whether it is transposed


def separate_square_weights(model: ir.Model) -> None:
    """Products that read a weight the other way round get a copy of it."""
    nodes = all_nodes(model)
    stored = [value for graph in (model.graph, *graphs_in(nodes)) for value in graph.initializers.values()]
    stored += [node.outputs[0] for node in standard(nodes, "Constant")]
    turned: set[ir.Node] = set()
    for weight in (value for value in stored if (facts_of(value).rank or 0) > 1):
        ways = {
            node: is_transposed ^ (node.op_type == "ConvTranspose" or bool(node.attributes.get_int("transB", 0)))
            for value, is_transposed in closure([(weight, False)], lambda view: _views_of(view, model))
            for node, index in value.uses()
            if index == 1 and operator_name(node) in _PRODUCTS and _is_square(node)
        }
        if len(set(ways.values())) > 1:
            forward = ways[min(ways, key=is_ours)]
            turned.update(node for node, way in ways.items() if way != forward)
    read_copies(filter(turned.__contains__, nodes))


def read_copies(products: Iterable[ir.Node]) -> None:
    """Of their second factors. Runtimes fold a Clip without bounds into a new constant, but see through an Identity."""
    for product in products:
        factor = input_of(product, 1)
        copy = placeholder(f"{origin_of(product)}/copy/Clip", facts_of(factor))
        marks = {ORIGIN: origin_of(product), SPARE_COPY: ""}
        clip = ir.Node("", "Clip", [factor], outputs=[copy], name=copy.name, metadata_props=marks)
        graph_of(product).insert_before(product, clip)
        product.replace_input_with(1, copy)


def _views_of(view: _View, model: ir.Model) -> Iterator[_View]:
    value, is_transposed = view
    for node, index in value.uses():
        if (callee := model.functions.get(node.op_identifier())) is not None:
            yield callee.inputs[index], is_transposed
        elif index == 0 and operator_name(node) in _KEEP_THE_ADDRESS:
            yield node.outputs[0], is_transposed ^ (node.op_type == "Transpose")


def _is_square(product: ir.Node) -> bool:
    shape = facts_of(input_of(product, 1)).shape
    if shape is None or len(shape) < 2:
        return shape is None
    if product.op_type in ("MatMul", "Gemm"):
        return shape[-1] == shape[-2] != 1
    return shape[1] != 1 and shape[0] == shape[1] * product.attributes.get_int("group", 1)
