"""What `export` does with adapters apart from their model: taking them from PEFT, and writing them to a folder."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from onnx_autodiff.data.model_folders import locate
from onnx_autodiff.edits import peft
from onnx_autodiff.edits.adapters import bases_of
from onnx_autodiff.edits.module_names import pieces_of
from onnx_autodiff.edits.stored_weights import prepare_with_homes
from onnx_autodiff.edits.switchable import make_switchable
from onnx_autodiff.edits.trained import with_trained_state
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.load import ModelLike, source_files, working_copy
from onnx_autodiff.graph.outputs import files_at, made, writing
from onnx_autodiff.graph.save import save
from onnx_autodiff.graph.state import ALPHA, read_file
from onnx_autodiff.options.running import StateLike

_MODEL, _ADAPTER = "model.onnx", "adapter.onnx_adapter"


def as_state(model: ModelLike, given: StateLike) -> StateLike:
    """`given` itself, unless it is PEFT's folder."""
    if isinstance(given, str | os.PathLike) and Path(given).is_dir():
        return peft.from_peft(Path(given), pieces_of(working_copy(model)))
    return given


def write_adapters(model: ModelLike, state: StateLike, kind: str, folder: Path) -> list[Path]:
    with_trained_state(model, state, {})  # It refuses the state of another model.
    arrays = read_file(Path(state)).arrays if isinstance(state, str | os.PathLike) else state
    source, factors = working_copy(model), peft.factors_in(arrays, f"--format {kind}")
    if kind == "peft":
        files = peft.to_peft(factors, pieces_of(source), float(arrays[ALPHA]))
        names = [peft.WEIGHTS, peft.CONFIG]
    else:
        files = locate(model, None).genai_files(_MODEL) if isinstance(model, str | os.PathLike) else {}
        names = [_ADAPTER, _MODEL, f"{_MODEL}.data", *files]
    _check_is_free(folder, names)
    with made(folder), writing(folder / names[0], [*source_files(source), *files_at(state)]) as draft:
        for name, content in files.items():
            draft.with_name(name).write_bytes(content)
        if kind != "peft":
            from onnx_autodiff.backends.adapter_files import write_adapter

            write_adapter(
                make_switchable(source, bases_of([*factors], source, prepare_with_homes(source)[1]), factors), draft
            )
            save(source, draft.with_name(_MODEL))
        return [folder / file.name for file in sorted(draft.parent.iterdir())]


def _check_is_free(folder: Path, names: Collection[str]) -> None:
    """The first of the `names` shows that the others are from an earlier export too."""
    found = [name for name in names if (folder / name).exists()]
    if found and next(iter(names)) not in found:
        raise UsageError(
            f"{folder} holds {list_names(found)}, which is never overwritten. Choose another folder with -o."
        )
