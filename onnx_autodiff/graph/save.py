"""Writing a model with its data and state files: all of them or none, and never over its source."""

from __future__ import annotations

import shutil
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph import state
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.load import PathLike, format_of, source_files
from onnx_autodiff.graph.proto import to_proto
from onnx_autodiff.graph.tensors import all_tensors, map_tensors, read

_MAX_EMBEDDED_BYTES = 1_800_000_000  # Protobuf stops at 2 GiB, and the graph needs room too.
_MIN_EXTERNAL_BYTES = 1024  # Shape inference cannot read a Reshape's target from another file.
_PAGE = 4096


def save(model: ir.Model | onnx.ModelProto, path: PathLike) -> list[Path]:
    """Write `model`, and return the files written, the model's own first.

    Weights go to `<path>.data` if the source kept them outside or they are too large for one file.
    The starting state, if there is one, goes to `<stem>.state.safetensors`.
    """
    path = Path(path)
    check_destination(path, source_files(model) if isinstance(model, ir.Model) else ())
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".onnx-autodiff-") as scratch:
            drafts = _write(model, Path(scratch) / path.name)
            files = [path.with_name(draft.name) for draft in drafts]
            for file in files[1:]:
                check_destination(file, _files_read(model))
            # The model moves last, so that it never appears without the files that it needs.
            for draft, file in reversed(list(zip(drafts, files))):
                draft.replace(file)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}. Choose another place with -o.") from error
    return files


def check_destination(path: Path, sources: Iterable[Path]) -> None:
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give the name of the file to write.")
        if not path.parent.is_dir():
            raise UsageError(f"the folder {path.parent} does not exist. Create it, or choose another output path.")
        if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
            raise UsageError(f"writing {path} would overwrite the source model. Choose another output path.")
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}. Choose another place with -o.") from error


def _files_read(model: ir.Model | onnx.ModelProto) -> set[Path]:
    if isinstance(model, onnx.ModelProto):
        return set()
    return {*source_files(model), *(Path(t.path) for t in all_tensors(model) if isinstance(t, ir.ExternalTensor))}


def _write(model: ir.Model | onnx.ModelProto, path: Path) -> list[Path]:
    files = [path]
    if isinstance(model, ir.Model):
        starting = state.starting_file(model)
        tensors = list(all_tensors(model))
        is_large = sum(tensor.nbytes for tensor in tensors) > _MAX_EMBEDDED_BYTES
        if is_large or any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors):
            model, data_path = copy_model(model), path.with_name(f"{path.name}.data")
            with data_path.open("wb") as data:
                map_tensors(model, lambda tensor: _move_out(tensor, data, data_path.name))
            files += [data_path] if data_path.stat().st_size else []
        model = to_proto(model)
    else:
        starting = state.StateFile({})
    with warnings.catch_warnings(action="ignore"):  # onnx calls its own text format experimental
        path.write_bytes(onnx.serialization.registry.get(format_of(path)).serialize_proto(model))
    if starting.arrays:
        files.append(state.file_beside(path))
        state.write_file(starting, files[-1])
        shutil.copymode(path, files[-1])  # safetensors makes its files private
    return files


def _move_out(tensor: ir.TensorProtocol, data: BinaryIO, location: str) -> ir.TensorProtocol:
    shape = ir.Shape(tensor.shape.numpy())
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    if tensor.nbytes < _MIN_EXTERNAL_BYTES:
        return ir.LazyTensor(lambda: ir.tensor(read(tensor), tensor.dtype), tensor.dtype, shape, name=tensor.name)
    data.write(bytes(-data.tell() % _PAGE))  # Aligned tensors can be mapped instead of copied.
    offset = data.tell()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(data)
    else:
        data.write(tensor.tobytes())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "")
