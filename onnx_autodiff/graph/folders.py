"""Which ONNX files of a folder make up its model. Optimum writes an encoder and up to three decoders."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from onnx_autodiff.errors import FileError, UsageError

USUAL_FILE, SUBFOLDER = "model.onnx", "onnx"
ENCODER = "encoder_model"
# The last cannot start a sequence, so one of the others must be there to train.
_DECODERS = ("decoder_model", "decoder_model_merged", "decoder_with_past_model")
_DECODER = re.compile(r"decoder_(?:model_merged|with_past_model|model)(_\w+)?\.onnx")


def model_files_in(folder: Path) -> list[str]:
    patterns = ("*.onnx", f"{SUBFOLDER}/*.onnx")
    return [found.relative_to(folder).as_posix() for pattern in patterns for found in folder.glob(pattern)]


def chosen_file(names: Collection[str], file: str | None, subject: object) -> str:
    """`file` is the user's choice."""
    wanted = [file] if file else [USUAL_FILE, *(f"{decoder}.onnx" for decoder in _DECODERS[:2])]
    if found := [name for own in wanted for name in (own, f"{SUBFOLDER}/{own}") if name in names]:
        return found[0]
    if not names:
        raise FileError(f"{subject} holds no ONNX file. Choose a model that has one, or export one with Optimum.")
    whole = [name for name in sorted(names) if {*names} == {name, *parts_of(name, names)}]
    if file or not whole:
        raise UsageError(f"{subject} has no {wanted[0]}. Name one of {', '.join(sorted(names))}, as with --file.")
    return whole[0]


def parts_of(name: str, names: Collection[str]) -> list[str]:
    """Those of the `names` that make one model with the decoder `name`: any encoder, then the decoder that trains.

    They share a suffix such as `_quantized`. An encoder that has none serves for all.
    """
    path = PurePosixPath(name)
    if (match := _DECODER.fullmatch(path.name)) is None:
        return []
    own, plain = (
        [path.with_name(f"{part}{suffix}.onnx").as_posix() for part in (ENCODER, *_DECODERS)]
        for suffix in (match[1] or "", "")
    )
    encoders, decoders = ([part for part in parts if part in names] for parts in ((own[0], plain[0]), own[1:]))
    return [*encoders[:1], *decoders] if decoders and decoders[0] != own[-1] else []


def parts_beside(file: Path) -> list[Path]:
    return [file.with_name(name) for name in parts_of(file.name, [found.name for found in file.parent.glob("*.onnx")])]


def is_encoder(file: Path) -> bool:
    return file.name.startswith(ENCODER)
