"""Keeping OpenVINO from confusing a square weight with its transpose.

It repacks a constant factor once for each address and shape, so a backward product would get the forward one's copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator

import onnx_ir as ir

from onnx_autodiff.emit.control import placeholder
from onnx_autodiff.graph.edit import graph_of
from onnx_autodiff.graph.marks import ORIGIN, SPARE_COPY, is_ours, origin_of
from onnx_autodiff.graph.scopes import input_of, standard, subgraphs, walk
from onnx_autodiff.graph.validate import callers_first
from onnx_autodiff.shapes.facts import facts_of

Use = tuple[ir.Node, int]


def separate_square_weights(model: ir.Model) -> None:
    """Each of our products reads a copy. Those that read it in different ways read different copies."""
    nodes = [node for graph in (model.graph, *callers_first(model)) for node in walk(graph)]
    products = filter(is_ours, standard(nodes, "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"))
    if not (squares := [(node, index) for node in products for index in _square_factors(node)]):
        return
    constants = _constants(nodes, model)
    ways = {(node, index): _way(node, index) for node, index in squares if node.inputs[index] in constants}
    depths = {way: depth for depth, (way, _) in enumerate(Counter(ways.values()).most_common(), 1)}
    for use, way in ways.items():
        for _ in range(depths[way]):
            read_a_copy(use)


def read_a_copy(use: Use) -> None:
    """Runtimes fold a Clip without bounds into a new constant, but see through an Identity."""
    (product, index), factor = use, input_of(*use)
    copy = placeholder(f"{origin_of(product)}/copy/Clip", facts_of(factor))
    marks = {ORIGIN: origin_of(product), SPARE_COPY: ""}
    clip = ir.Node("", "Clip", [factor], outputs=[copy], name=copy.name, metadata_props=marks)
    graph_of(product).insert_before(product, clip)
    product.replace_input_with(index, copy)


def _square_factors(product: ir.Node) -> Iterator[int]:
    for index in range(len(product.inputs)) if product.op_type == "Einsum" else [1]:
        facts = facts_of(input_of(product, index))
        sizes = [size for size in facts.shape or () if size != 1]
        if product.op_type.startswith("Conv") and facts.shape:
            sizes = [facts.shape[0], facts.shape[1] * product.attributes.get_int("group", 1)] * (facts.shape[1] != 1)
        if facts.is_float and (facts.shape is None or len(set(sizes[-2:])) < len(sizes[-2:])):
            yield index


def _way(product: ir.Node, index: int) -> Hashable:
    if product.op_type == "Einsum":
        return product.attributes.get_string("equation"), index
    return product.op_type == "ConvTranspose" or bool(product.attributes.get_int("transB", 0))


def _constants(nodes: Iterable[ir.Node], model: ir.Model) -> Container[ir.Value | None]:
    """What OpenVINO may fold. It may know sizes and indices that we do not, and it lets no default be overridden."""
    found: set[ir.Value | None] = {None, *model.graph.initializers.values()}
    for node in nodes:
        if (callee := model.functions.get(node.op_identifier())) is not None:
            found.update(inner for inner, outer in zip(callee.inputs, node.inputs) if outer in found)
        if all(x in found or (x and index and not facts_of(x).is_float) for index, x in enumerate(node.inputs)):
            found.update(node.outputs)
        for graph in subgraphs(node):
            found.update(graph.initializers.values())
    return found
