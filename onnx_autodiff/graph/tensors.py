"""The tensors that a model stores, as initializers or in Constant nodes, in memory or on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_autodiff.graph.scopes import all_graphs, all_nodes, graphs_in, roots

Array = npt.NDArray[Any]

_CHUNK_ELEMENTS = 1 << 22
_LITERAL_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The numbers behind an initializer or a Constant's output."""
    node = value.producer()
    if node is None:
        return value.const_value
    if node.op_type != "Constant" or node.domain:
        return None
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.name == "value":
            return _tensor_in(attribute)
        if attribute.name in _LITERAL_TYPES:
            return ir.tensor(np.array(attribute.value, _LITERAL_TYPES[attribute.name]))
    return None


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    """For a value that is known to be stored."""
    tensor = stored_tensor(value)
    assert tensor is not None, f"{value.name} is not stored"
    return tensor


def shallow_copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same data under a name of its own: onnx-ir renames a tensor along with the value that holds it."""
    shape = ir.Shape(tensor.shape.numpy())
    if isinstance(tensor, ir.ExternalTensor):
        return relocated(tensor, Path(tensor.base_dir), Path(tensor.location))
    if tensor.dtype == ir.DataType.STRING:
        return ir.StringTensor(tensor.numpy(), shape=shape, name=tensor.name)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, shape, name=tensor.name)


def relocated(tensor: ir.ExternalTensor, folder: Path, location: Path) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        location.as_posix(),
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name or "",
        base_dir=folder,
    )


def read(tensor: ir.TensorProtocol) -> Array:
    """The tensor's numbers. Unlike `numpy()`, this leaves no file mapped."""
    if isinstance(tensor, ir.ExternalTensor):
        return np.array(shallow_copy(tensor).numpy())
    return tensor.numpy()


def chunks(tensor: ir.TensorProtocol) -> Iterator[Array]:
    """A float tensor's numbers in flat pieces, so that one on disk is never in memory whole."""
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.numpy().ravel()
        return
    with Path(tensor.path).open("rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.size, _CHUNK_ELEMENTS):
            count = min(_CHUNK_ELEMENTS, tensor.size - start)
            yield np.frombuffer(file.read(int(count * tensor.dtype.itemsize)), tensor.dtype.numpy())


def digest_of(tensor: ir.TensorProtocol) -> bytes:
    digest = hashlib.sha256(str(tensor.shape.numpy()).encode())
    for chunk in chunks(tensor):
        digest.update(chunk.tobytes())
    return digest.digest()


def all_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    nodes = [node for node in all_nodes(model) if node.attributes.data]
    for graph in (*roots(model), *graphs_in(nodes)):
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
    for node in nodes:
        yield from map(_tensor_in, _tensor_attributes(node))


def map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in graph:
            for attribute in _tensor_attributes(node):
                if (changed := change(_tensor_in(attribute))) is not attribute.value:
                    node.attributes.add(ir.AttrTensor(attribute.name, changed))


def _tensor_in(attribute: ir.Attr) -> ir.TensorProtocol:
    tensor: ir.TensorProtocol = attribute.value  # `as_tensor` checks a protocol, which takes longer than all else here.
    return tensor


def _tensor_attributes(node: ir.Node) -> list[ir.Attr]:
    return [a for a in node.attributes.data.values() if a.type is ir.AttributeType.TENSOR and not a.is_ref()]
