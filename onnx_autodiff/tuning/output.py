"""The folder that `finetune` writes. It is a valid model in turn."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_autodiff.data.documents import as_json
from onnx_autodiff.errors import FileError, UsageError, list_names
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.outputs import writing
from onnx_autodiff.graph.save import save
from onnx_autodiff.options.tuning import CLASSIFY, REGRESS, TAG
from onnx_autodiff.runtime.encoded import DIGEST
from onnx_autodiff.tuning.subject import Subject
from onnx_autodiff.tuning.tasks import Task

MODEL, STEP, STATE = "model.onnx", "step.onnx", "state.safetensors"
METRICS, CURVES, RECIPE = "metrics.json", "curves.svg", "recipe.json"
_CLUTTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\.onnx-autodiff-.*")


def check_folder(folder: Path, names: Collection[str], read: Collection[Path]) -> None:
    """It may hold only what an earlier run wrote, and this one will replace: the files of these `names`."""
    remedy = "Choose another folder with -o"
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, and finetune writes a folder. {remedy}.")
    if inside := [path for path in read if path.absolute().parent.resolve() == folder.resolve()]:
        raise UsageError(f"{folder} holds {inside[0].name}, which is read, and is never overwritten. {remedy}.")
    if folders := [path for path in read if path.is_dir() and folder.resolve().is_relative_to(path.resolve())]:
        raise UsageError(f"{folder} lies in {folders[0]}, which holds the data. {remedy}.")
    try:
        found = (
            sorted(path.name for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))
            if folder.exists()
            else []
        )
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}. {remedy}.") from error
    is_interrupted = DIGEST in state.progress_in(folder / STATE).get("settings", ())
    own = (
        {*names, *(f"{name}.data" for name in names)}
        if _has_recipe(folder)
        else {STATE} & {*names}
        if is_interrupted
        else ()
    )
    if others := [name for name in found if name not in own]:
        raise UsageError(
            f"{folder} holds other files, such as {list_names(others)}, and is never overwritten. {remedy}."
        )


def _has_recipe(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return manifest.KEY in json.loads((folder / RECIPE).read_bytes())
    return False


def write(folder: Path, models: Mapping[str, ir.Model], others: Mapping[str, bytes]) -> list[Path]:
    """The models and the files beside them, all or none."""
    path = folder / next(iter(models))
    if (beside := state.file_beside(path)).is_file() and not state.is_starting_file(beside):
        raise UsageError(f"{beside} may hold training, and is never overwritten. Choose another folder with -o.")
    with writing(path) as draft:
        names = [file.name for name, model in models.items() for file in save(model, draft.with_name(name))]
        for name, content in others.items():
            draft.with_name(name).write_bytes(content)
    return [path.with_name(name) for name in (*names, *others)]


def config_for(task: Task, subject: Subject, teacher: Subject | None, has_new_head: bool, own: dict[str, Any]) -> bytes:
    """As transformers reads it. What only we need is under our own key."""
    config = {key: value for key, value in subject.config.items() if key != "_name_or_path"}
    classes = task.classes or (teacher.classes if teacher else None)
    if has_new_head or task.width or classes:
        names = list(classes or (f"LABEL_{index}" for index in range(task.width)))
        config = {
            key: value for key, value in config.items() if key not in ("num_labels", "num_classes", "problem_type")
        }
        config |= {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
    if task.name in (CLASSIFY, REGRESS):
        kind = "multi_label" if task.is_multi_label else "single_label"
        config["problem_type"] = "regression" if task.name == REGRESS else f"{kind}_classification"
    if has_new_head and config.get("architectures"):
        family = re.sub(r"(For[A-Z].*|(LMHead|Encoder)?Model)$", "", str(config["architectures"][0]))
        scope = "Token" if task.name == TAG else "Image" if subject.kind == "image" else "Sequence"
        config["architectures"] = [f"{family}For{scope}Classification"]
    return as_json(config | {manifest.KEY: own})
