"""Finding where in a source each weight of its prepared form is stored, and telling one source from another."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.graph.edit import hold_in_constant
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import all_graphs, all_nodes, defined_in, is_used, name_of, operator_name
from onnx_autodiff.graph.state import DOWN, HEAD_WEIGHTS, UP
from onnx_autodiff.graph.tensors import digest_of, stored_tensor
from onnx_autodiff.prepare.functions import HOME
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.shapes.facts import FLOATS

GIVE_THE_SOURCE = "Give the model that the step model was made from"

_QUANTIZED = (ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Argument:
    """An attribute of a call, or a function's default for it, that holds a weight."""

    attributes: MutableMapping[str, ir.Attr]
    name: str


Homes = Mapping[str, ir.Value | Argument]


def prepare_with_homes(source: ir.Model) -> tuple[ir.Model, Homes]:
    """The prepared copy of `source`, and for the name of each tensor that it stores, its place in the source."""
    for graph in all_graphs(source):
        for value in defined_in(graph):
            if stored_tensor(value) is not None:
                value.meta[HOME] = value
    calls = [node for node in all_nodes(source) if node.op_identifier() in source.functions]
    holders = [
        *((n.meta, n.attributes) for n in calls),
        *((f.graph.meta, f.attributes) for f in source.functions.values()),
    ]
    for meta, attributes in holders:
        meta[HOME] = {name: Argument(attributes, name) for name in attributes}
    prepared = prepared_copy(source)
    return prepared, {name_of(value): value.meta[HOME] for value in defined_in(prepared.graph) if HOME in value.meta}


def store(source: ir.Model, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """Add a weight to the main graph. Before IR version 4, an initializer would have to be an input too."""
    value = ir.Value(name=name)
    if source.ir_version < 4:
        hold_in_constant(value, tensor, source.graph)
    else:
        value.const_value = tensor
        source.graph.register_initializer(value)
    return value


def fingerprint(prepared: ir.Model) -> str:
    """A hash of the weights. It ignores their names and places, so a derived model has that of its source."""
    digests = set()
    for value in defined_in(prepared.graph):
        is_sources = not is_ours(value.producer()) and not name_of(value).endswith((DOWN, UP, *HEAD_WEIGHTS))
        tensor = stored_tensor(value) if is_used(value) and is_sources else None
        if tensor is not None and tensor.size and tensor.shape.rank() and tensor.dtype in (*FLOATS, *_QUANTIZED):
            digests.add(digest_of(tensor))
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def structure(prepared: ir.Model) -> str:
    """A hash of the source's operators, which tells apart two models with the same weights."""
    operators = [operator_name(node) for node in all_nodes(prepared) if not is_ours(node)]
    return hashlib.sha256(" ".join(operators).encode()).hexdigest()[:16]
