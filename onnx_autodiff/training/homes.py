"""Finding where in a source each weight of its prepared form is stored, and telling one source from another."""

from __future__ import annotations

import hashlib

import onnx_ir as ir

from onnx_autodiff.graph.scopes import all_graphs, defined_in, is_used, name_of
from onnx_autodiff.graph.tensors import chunks, stored_tensor
from onnx_autodiff.prepare.hoist import is_ours
from onnx_autodiff.prepare.pipeline import prepare
from onnx_autodiff.shapes.facts import FLOATS
from onnx_autodiff.training.options import DOWN, UP

_HOME = "onnx_autodiff.home"
_QUANTIZED = (ir.DataType.INT8, ir.DataType.UINT8)


def prepare_with_homes(source: ir.Model) -> tuple[ir.Model, dict[str, ir.Value]]:
    """The prepared copy of `source`, and for the name of each tensor that it stores, the source's own value."""
    for graph in all_graphs(source):
        for value in defined_in(graph):
            if stored_tensor(value) is not None:
                value.meta[_HOME] = value
    prepared = prepare(source)
    return prepared, {name_of(value): value.meta[_HOME] for value in defined_in(prepared.graph) if _HOME in value.meta}


def store(source: ir.Model, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """Add a weight to the main graph. Before IR version 4, an initializer would have to be an input too."""
    value = ir.Value(name=name)
    if source.ir_version < 4:
        holder = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[value])
        source.graph.insert_before(source.graph[0], holder)
    else:
        value.const_value = tensor
        source.graph.register_initializer(value)
    return value


def fingerprint(prepared: ir.Model) -> str:
    """A hash of the weights. It ignores their names and places, so a derived model has that of its source."""
    digests = set()
    for value in defined_in(prepared.graph):
        is_sources = not is_ours(value) and not name_of(value).endswith((DOWN, UP))
        tensor = stored_tensor(value) if is_used(value) and is_sources else None
        if tensor is not None and tensor.size and tensor.shape.rank() and tensor.dtype in (*FLOATS, *_QUANTIZED):
            digest = hashlib.sha256(str(tensor.shape.numpy()).encode())
            for chunk in chunks(tensor):
                digest.update(chunk.tobytes())
            digests.add(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
