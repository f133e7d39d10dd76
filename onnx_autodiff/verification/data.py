"""Reading the inputs that a user supplies."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx_autodiff.data.arrays import read_arrays
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph.scopes import name_of, required_inputs
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import PathLike
from onnx_autodiff.shapes.facts import Kind, contradict, facts_of
from onnx_autodiff.verification.values import Datum


def read_data(data: PathLike | Mapping[str, Datum], graph: ir.Graph) -> dict[ir.Value, Datum]:
    """Some or all of the inputs of `graph`, each in the type that it declares."""
    if isinstance(data, str | os.PathLike):
        data = _read_path(Path(data), graph)
    inputs = {name_of(value): value for value in graph.inputs}
    if unknown := [name for name in data if name not in inputs]:
        raise UsageError(f"--data holds '{unknown[0]}', which is no input. The inputs: {', '.join(inputs)}.")
    return {inputs[name]: _conform(datum, inputs[name]) for name, datum in data.items()}


def _read_path(path: Path, graph: ir.Graph) -> dict[str, Datum]:
    if not path.is_dir():
        return read_arrays(path, set(map(name_of, graph.inputs)))
    try:
        return _read_test_data_set(path, graph)
    except (OSError, ValueError, TypeError, MemoryError, DecodeError) as error:
        raise FileError(f"cannot read {path}: {str(error).rstrip('.')}. Save plain arrays with numpy.savez.") from error


def _read_test_data_set(folder: Path, graph: ir.Graph) -> dict[str, Datum]:
    """`input_0.pb` is the first input that has no initializer, unless the tensor names another."""
    names, found = set(map(name_of, graph.inputs)), {}
    for index, value in enumerate(required_inputs(graph)):
        if (file := folder / f"input_{index}.pb").exists():
            name, datum = _parse(file.read_bytes(), facts_of(value).kind)
            found[name if name in names else name_of(value)] = datum
    if not found:
        raise FileError(f"{folder} holds no input_0.pb. Give an ONNX test_data_set_0 folder, or an .npz file.")
    return found


def _parse(content: bytes, kind: Kind) -> tuple[str, Datum]:
    if kind is Kind.TENSOR:
        tensor = onnx.TensorProto.FromString(content)
        if tensor.external_data:
            raise ValueError("a tensor keeps its data in another file")
        return tensor.name, numpy_helper.to_array(tensor)
    if kind is Kind.SEQUENCE:
        sequence = onnx.SequenceProto.FromString(content)
        return sequence.name, numpy_helper.to_list(sequence)
    optional = onnx.OptionalProto.FromString(content)
    return optional.name, numpy_helper.to_optional(optional)


def _conform(datum: Datum, value: ir.Value) -> Datum:
    kind = facts_of(value).kind
    if kind is Kind.OTHER or (datum is None and kind in (Kind.OPTIONAL, Kind.OPTIONAL_SEQUENCE)):
        return datum
    if kind in (Kind.SEQUENCE, Kind.OPTIONAL_SEQUENCE):
        return [_conform_tensor(np.asarray(item), value) for item in datum]
    return _conform_tensor(np.asarray(datum), value)


def _conform_tensor(array: Array, value: ir.Value) -> Array:
    facts = facts_of(value)
    if contradict(facts.shape, array.shape):
        raise UsageError(f"--data: '{value.name}' has shape {list(array.shape)}, but the model takes {value.shape}.")
    wanted = facts.dtype.numpy()
    is_text = array.dtype.kind in "OSU"
    if is_text == (facts.dtype == ir.DataType.STRING):
        with np.errstate(all="ignore"):
            converted = array.astype(wanted)
        if facts.is_float or np.array_equal(converted, array):
            return converted
    raise UsageError(f"--data: '{value.name}' holds {array.dtype} values that are not {wanted}, which the model takes.")
