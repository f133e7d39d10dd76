"""`export`: the source model, with trained weights and statistics in place of its own."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Unpack, overload

import onnx
import onnx_ir as ir

from onnx_autodiff.api.folders import parts_in, write_onnx_adapter, write_parts, write_peft
from onnx_autodiff.edits.module_names import pieces_of
from onnx_autodiff.edits.peft import from_peft
from onnx_autodiff.edits.trained import with_trained_state
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.load import ModelLike, note_sources, working_copy
from onnx_autodiff.graph.outputs import check_destination, files_at
from onnx_autodiff.graph.proto import like
from onnx_autodiff.graph.save import save
from onnx_autodiff.graph.state import read_file
from onnx_autodiff.options.declare import PathLike, declared, documented, filled
from onnx_autodiff.options.running import FitOptions, StateLike
from onnx_autodiff.options.transforms import ExportOptions, FormatOptions

_FOLDERS = {"peft": write_peft, "onnx-adapter": write_onnx_adapter}


@overload
def export(
    model: onnx.ModelProto,
    state: StateLike,
    *,
    format: Literal["onnx"] = "onnx",
    output: PathLike | None = None,
    **options: Unpack[ExportOptions],
) -> onnx.ModelProto: ...
@overload
def export(
    model: PathLike | ir.Model,
    state: StateLike,
    *,
    format: Literal["onnx"] = "onnx",
    output: PathLike | None = None,
    **options: Unpack[ExportOptions],
) -> ir.Model: ...
@overload
def export(
    model: ModelLike, state: StateLike, *, format: Literal["peft", "onnx-adapter"], output: PathLike
) -> list[Path]: ...
@documented(FormatOptions)
def export(
    model: ModelLike,
    state: StateLike,
    *,
    format: str = "onnx",
    output: PathLike | None = None,
    **options: Unpack[ExportOptions],
) -> object:
    """A copy of the source `model` for inference, holding the weights and statistics of `state`.

    With a `format` for adapters, it returns the files that it wrote in the folder `output`. So it does for an encoder
    and its decoders, unless `output` ends in `.onnx`.

    Args:
        model: The source that the step model was made from. For a `ModelProto`, a `ModelProto` is returned.
        state: A state file, arrays by the step model's input names, or a folder with an adapter of PEFT's.

    Raises:
        AutodiffError: A file or an option is bad, or the state belongs to another model.
    """
    exported, files, _ = carry_out(model, state, {"format": format, "output": output, **options})
    return files if exported is None else like(model, exported)


def carry_out(
    model: ModelLike, given: StateLike, keywords: Mapping[str, object]
) -> tuple[ir.Model | None, list[Path], list[str]]:
    """The model unless a folder is written, the files that were written, and the names of the trained tensors."""
    options, given = filled(FormatOptions, keywords), declared(FitOptions)["state"].checked(given) or {}
    output = None if options["output"] is None else Path(options["output"])
    is_parted = output is not None and output.suffix != ".onnx" and parts_in(model)
    write = _FOLDERS.get(options["format"], write_parts if is_parted else None)
    if write is not None and (output is None or options["weights"] != "embedded"):
        subject = "a model of several files" if write is write_parts else f"--format {options['format']}"
        raise UsageError(f"{subject} takes a folder as its output, and no --weights.")
    if write is None and output is not None:
        check_destination(output, files_at(model, given))
    source = working_copy(model)
    note_sources(source, files_at(given))
    if isinstance(given, str | os.PathLike) and Path(given).is_dir():
        given = from_peft(Path(given), pieces_of(source))
    exported, replaced = with_trained_state(source, given, {"weights": options["weights"]})
    if write is None or output is None:
        return exported, [] if output is None else save(exported, output), replaced
    arrays = read_file(Path(given)).arrays if isinstance(given, str | os.PathLike) else given
    return None, write(model, source, arrays, output), replaced
