"""Finding a model, and the files that say how its data is prepared: in a folder, or on the Hugging Face hub."""

from __future__ import annotations

import glob
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_autodiff.data.documents import as_json
from onnx_autodiff.data.extras import importing
from onnx_autodiff.edits.module_names import GENAI_CONFIG
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph.folders import SUBFOLDER, USUAL_FILE, chosen_file, model_files_in, parts_of
from onnx_autodiff.options.declare import PathLike

CONFIG, TOKENIZER, PREPROCESSOR = "config.json", "tokenizer.json", "preprocessor_config.json"
CHAT_TEMPLATE, GENERATION = "chat_template.jinja", "generation_config.json"
TOKENIZER_FILES = (
    *(TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json"),
    *("merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", CHAT_TEMPLATE),
    *("normalizer.json", GENERATION),
)


@dataclass(frozen=True)
class ModelFolder:
    """`stem` is what an output is named after."""

    file: Path
    folder: Path
    stem: Path

    def settings(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            settings = json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise FileError(f"cannot read {path}: {error}. Correct it, or download it again.") from error
        if not isinstance(settings, dict):
            raise FileError(f"{path} holds no JSON object. Correct it, or download it again.")
        return settings

    def tokenizer_files(self) -> dict[str, bytes]:
        return self.contents(*TOKENIZER_FILES)

    def contents(self, *names: str) -> dict[str, bytes]:
        """Of those that are there."""
        return {name: path.read_bytes() for name in names if (path := self.folder / name).is_file()}

    def genai_files(self, filename: str) -> dict[str, bytes]:
        """What onnxruntime-genai needs beside a model called `filename`. Nothing, unless it loads this folder too."""
        config = self.settings(GENAI_CONFIG)
        if "decoder" not in config.get("model", {}):
            return {}
        config["model"]["decoder"]["filename"] = filename
        return self.tokenizer_files() | {GENAI_CONFIG: as_json(config)}


def locate(model: PathLike, file: str | None) -> ModelFolder:
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"expected a file, a folder or a name on the hub, not {type(model).__name__}. Save the model.")
    path = Path(model)
    if path.is_dir():
        chosen = file if file and (path / file).is_file() else chosen_file(model_files_in(path), file, path)
        return ModelFolder(path / chosen, path, path if path.name not in ("", "..") else path.resolve())
    is_name = re.fullmatch(r"[\w.-]+/[\w.-]+", os.fspath(model)) and path.suffix != ".onnx" and not path.parent.exists()
    if is_name:
        return _downloaded(os.fspath(model), file)
    if not path.exists():
        raise FileError(f"cannot read {path}: there is no such file or folder. Check the path.")
    if file is not None:
        raise UsageError(f"--file picks among the files of a folder, and {path} is one file. Leave it out.")
    folder = path.absolute().parent
    is_below = folder.name == SUBFOLDER and not any((folder / name).exists() for name in (CONFIG, GENAI_CONFIG))
    return ModelFolder(path, folder.parent if is_below else path.parent, path.with_suffix(""))


def _downloaded(name: str, file: str | None) -> ModelFolder:
    with importing("text", f"downloading {name}"):
        import huggingface_hub as hub

    def fetch(*models: str) -> Path:
        patterns = [glob.escape(model) + suffix for model in models for suffix in ("", "[._]data*")]
        return Path(
            hub.snapshot_download(
                name, allow_patterns=[CONFIG, GENAI_CONFIG, PREPROCESSOR, *TOKENIZER_FILES, *patterns]
            )
        )

    usual = [f"{place}{file or USUAL_FILE}" for place in ("", f"{SUBFOLDER}/")]
    try:
        folder = fetch(*usual)  # This also works offline, from the cache.
        if parts_of(chosen := next((model for model in usual if (folder / model).is_file()), ""), usual) or not chosen:
            names = [found for found in hub.list_repo_files(name) if found.endswith(".onnx")]
            folder = fetch(chosen := chosen_file(names, file, name), *parts_of(chosen, names))
    except (FileError, UsageError):
        raise
    except Exception as error:  # They share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise FileError(f"{name} is no folder here, and cannot be downloaded: {cause}. Check the name.") from error
    return ModelFolder(folder / chosen, folder, Path(name.partition("/")[2]))
