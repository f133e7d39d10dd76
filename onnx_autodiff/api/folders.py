"""What `export` writes as a folder: adapters apart from their model, or a model that has several files."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.data.model_folders import CONFIG, PREPROCESSOR, TOKENIZER_FILES, locate
from onnx_autodiff.edits import peft
from onnx_autodiff.edits.adapters import bases_of
from onnx_autodiff.edits.module_names import pieces_of
from onnx_autodiff.edits.parts import with_state_in_parts
from onnx_autodiff.edits.stored_weights import prepare_with_homes
from onnx_autodiff.edits.switchable import make_switchable
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.folders import parts_beside
from onnx_autodiff.graph.load import ModelLike, source_files
from onnx_autodiff.graph.outputs import made, writing
from onnx_autodiff.graph.save import save
from onnx_autodiff.graph.state import ALPHA
from onnx_autodiff.graph.tensors import Array

State = Mapping[str, Array]

_MODEL, _ADAPTER = "model.onnx", "adapter.onnx_adapter"


def parts_in(model: ModelLike) -> list[Path]:
    is_folder = isinstance(model, str | os.PathLike) and Path(model).is_dir()
    return parts_beside(locate(Path(str(model)), None).file) if is_folder else []


def write_parts(model: ModelLike, source: ir.Model, state: State, folder: Path) -> list[Path]:
    parts = parts_in(model)
    others = locate(parts[0], None).contents(CONFIG, PREPROCESSOR, *TOKENIZER_FILES)
    return _write(folder, with_state_in_parts(source, parts, state), others, source)


def write_peft(model: ModelLike, source: ir.Model, state: State, folder: Path) -> list[Path]:
    factors = peft.factors_in(state, "--format peft")
    return _write(folder, {}, peft.to_peft(factors, pieces_of(source), float(state[ALPHA])), source)


def write_onnx_adapter(model: ModelLike, source: ir.Model, state: State, folder: Path) -> list[Path]:
    from onnx_autodiff.backends.adapter_files import adapter_file

    if parts_in(model):
        raise UsageError("--format onnx-adapter takes a model of one file. Use --format peft, or leave the option out.")
    factors = peft.factors_in(state, "--format onnx-adapter")
    feeds = make_switchable(source, bases_of([*factors], source, prepare_with_homes(source)[1]), factors)
    others = locate(model, None).genai_files(_MODEL) if isinstance(model, str | os.PathLike) else {}
    return _write(folder, {_MODEL: source}, {_ADAPTER: adapter_file(feeds), **others}, source)


def _write(folder: Path, models: Mapping[str, ir.Model], others: Mapping[str, bytes], source: ir.Model) -> list[Path]:
    names = [*others, *models] if _ADAPTER in others else [*models, *others]
    _check_is_free(folder, [*names, *(f"{name}.data" for name in models)])
    with made(folder), writing(folder / names[0], source_files(source)) as draft:
        for name, model in models.items():
            save(model, draft.with_name(name))
        for name, content in others.items():
            draft.with_name(name).write_bytes(content)
        return [folder / file.name for file in sorted(draft.parent.iterdir())]


def _check_is_free(folder: Path, names: Collection[str]) -> None:
    """The first of the `names` shows that the others are from an earlier export too."""
    found = [name for name in names if (folder / name).exists()]
    if found and next(iter(names)) not in found:
        raise UsageError(
            f"{folder} holds {list_names(found)}, which is never overwritten. Choose another folder with -o."
        )
