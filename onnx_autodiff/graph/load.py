"""Reading a model, with external weights checked and left on disk."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf import json_format, message, text_format

from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph import state
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.folders import chosen_file, is_encoder, model_files_in, parts_beside
from onnx_autodiff.graph.joining import joined
from onnx_autodiff.graph.proto import from_proto
from onnx_autodiff.graph.tensors import all_tensors, map_tensors, relocated
from onnx_autodiff.graph.validate import validate
from onnx_autodiff.options.declare import PathLike

ModelLike = PathLike | ir.Model | onnx.ModelProto

_SOURCE_FILES = "onnx_autodiff.source_files"
_PARSE_ERRORS = (
    message.DecodeError,
    text_format.ParseError,
    json_format.ParseError,
    onnx.parser.ParseError,
    ValueError,
    RecursionError,
)


def load(path: PathLike) -> ir.Model:
    """Read an ONNX file, or the model in a folder. Weights in external data files stay on disk until they are needed.

    An encoder and a decoder in one folder are read as one model.
    """
    path = Path(path)
    if path.is_dir():
        return load_with_parts(path / chosen_file(model_files_in(path), None, path))
    proto = _parse(path)
    try:
        with _quiet():
            model = _accept(from_proto(proto), path.absolute())
    except FileError as error:
        raise FileError(f"{path}: {error}") from error
    if state.attach_file(model, beside := state.file_beside(path.absolute())):
        note_sources(model, [beside])
    return model


def load_with_parts(file: Path) -> ir.Model:
    """As `load`, but a decoder is read without its caches, and joined to any encoder beside it."""
    if not (parts := parts_beside(file)):
        return load(file)
    encoder = load(parts[0]) if is_encoder(parts[0]) else None
    model = joined(encoder, load(parts[encoder is not None]))
    note_sources(model, [*parts, *(source_files(encoder) if encoder else ())])
    return model


def working_copy(model: ModelLike) -> ir.Model:
    """A checked model that the caller may change without touching `model`."""
    if isinstance(model, ir.Model):
        return _accept(copy_model(model), None)
    if isinstance(model, onnx.ModelProto):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        with _quiet():
            converted = from_proto(copy)
        if any(isinstance(tensor, ir.ExternalTensor) for tensor in all_tensors(converted)):
            raise UsageError("this ModelProto was loaded without its external data. Pass the model's path instead.")
        return _accept(converted, None)
    if isinstance(model, str | os.PathLike):
        return load(model)
    raise UsageError(f"expected a path, an onnx_ir.Model or an onnx.ModelProto, not {type(model).__name__}.")


def source_files(model: ir.Model) -> frozenset[Path]:
    """The files that this model, or the one it was derived from, was read from."""
    return frozenset(model.meta.get(_SOURCE_FILES, ()))


def note_sources(model: ir.Model, files: Iterable[PathLike]) -> None:
    """Record more files that went into `model`, so that saving it never replaces them."""
    model.meta[_SOURCE_FILES] = source_files(model) | {Path(file).resolve() for file in files}


def format_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def _parse(path: Path) -> onnx.ModelProto:
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx calls its own text format experimental
            proto = onnx.load(path, format_of(path), load_external_data=False)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except _PARSE_ERRORS as error:
        raise FileError(f"{path} is not an ONNX model: {_what_it_is(path, error)}") from error
    if not proto.HasField("graph"):
        raise FileError(f"{path} is not an ONNX model: {_what_it_is(path, None)}")
    return proto


def _what_it_is(path: Path, error: Exception | None) -> str:
    with path.open("rb") as file:
        head = file.read(256)
    if not head:
        return "it is empty. Download or export it again."
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` to fetch the model."
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is an HTML page. Download the raw file, not the page that shows it."
    if head[4:8] == b"ORTM":
        return "it is in onnxruntime's .ort format. Use the .onnx file that it was made from."
    if isinstance(error, RecursionError) or "MaxDepth" in str(error):
        return "its subgraphs nest deeper than protobuf allows, which is 31. Flatten some of them."
    if head.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "it is a zip archive or a PyTorch checkpoint. Unpack it, or export it with torch.onnx.export."
    if error is None or isinstance(error, message.DecodeError):
        return "it is cut short, or in another format. Download or export it again."
    return f"{' '.join(str(error).split())[:300]} Correct the text."


def _accept(model: ir.Model, path: Path | None) -> ir.Model:
    validate(model)
    files = {*source_files(model), *([path.resolve()] if path else [])}

    def locate(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        file = _data_file(tensor, path)
        files.add(file)
        return relocated(tensor, file.parent, Path(file.name))

    map_tensors(model, locate)
    model.meta[_SOURCE_FILES] = frozenset(files)
    return model


def _data_file(tensor: ir.ExternalTensor, model_path: Path | None) -> Path:
    """Where the tensor's bytes really are. A model must not be able to read just any file on the machine."""
    folder = model_path.parent if model_path else Path(tensor.base_dir)
    location = os.fspath(tensor.location)
    subject = f"the data of '{tensor.name}' is in '{location}'"
    if "\0" in location:
        raise FileError(f"{subject}, which is no file name. Export the model again.")
    file = Path(os.path.realpath(folder / location))
    stays_inside = not Path(location).is_absolute() and Path(os.path.normpath(location)).parts[:1] != ("..",)
    # In the Hugging Face cache, the model and its data are both links into one folder of blobs.
    beside_model = model_path is not None and file.parent == model_path.resolve().parent
    if not (stays_inside and (beside_model or file.is_relative_to(folder.resolve()))):
        raise FileError(f"{subject}, which leads out of the model's folder. Copy the data beside the model.")
    if not file.is_file():
        raise FileError(f"{subject}, which is missing. Put that file beside the model.")
    status, start = file.stat(), tensor.offset or 0
    if start < 0 or tensor.length not in (None, 0, tensor.nbytes):
        raise FileError(f"{subject}, at an offset or length that cannot be right. Export the model again.")
    if status.st_size < start + tensor.nbytes:
        raise FileError(f"{subject}, which is too short to hold it. Download or export the model again.")
    if status.st_nlink > 1:
        raise FileError(f"{subject}, a hard link, which ONNX's libraries refuse to read. Replace it by a copy.")
    return file


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """onnx-ir logs a model's faults and goes on. We report them ourselves, once."""
    logger = logging.getLogger("onnx_ir.serde")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
