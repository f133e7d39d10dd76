"""The data of an encoder and a decoder: what the one reads, and the tokens that the other should write for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_autodiff.data.audio import FEATURES, AudioEncoder
from onnx_autodiff.data.encoder import Encoder, Inputs
from onnx_autodiff.data.model_folders import CONFIG, GENERATION, ModelFolder
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.data.text import TextEncoder, Tokens
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.tensors import Array

Pair = tuple[Any, Tokens]

_OF_DECODER, _WHISPER = "decoder_", "whisper"
# Others mark their targets with a language or have a second tokenizer, and their files do not say how.
_FAMILIES = ("t5", "mt5", "umt5", "longt5", "bart", _WHISPER)


class PairEncoder(Encoder[Pair]):
    """It reads two columns: a prompt or a recording, and its completion."""

    def __init__(self, model: ModelFolder, inputs: Inputs, max_length: int | None, language: str | None) -> None:
        config = model.settings(CONFIG)
        if (family := config.get("model_type")) not in _FAMILIES:
            raise UsageError(
                f"finetune knows the targets of {', '.join(_FAMILIES)}, and {model.folder / CONFIG} has the model_type "
                f"{family!r}. Use `grad` and `fit`, with arrays."
            )
        decoders = {name.removeprefix(_OF_DECODER): x for name, x in inputs.items() if name.startswith(_OF_DECODER)}
        encoders = {name: x for name, x in inputs.items() if not name.startswith(_OF_DECODER)}
        self._source: Encoder[Any] = (
            AudioEncoder(model) if FEATURES in inputs else TextEncoder(model, encoders, max_length)
        )
        self._target, settings = TextEncoder(model, decoders, max_length), config | model.settings(GENERATION)
        if not isinstance(start := settings.get("decoder_start_token_id"), int):
            raise UsageError(f"{model.folder / CONFIG} has no decoder_start_token_id. Put the model's own file there.")
        self._start, self.can_pad = [start], self._source.can_pad
        self._end: list[int] = []
        if family == _WHISPER:
            self._start += _whispers_prompt(settings, language)
            self._end = [settings["eos_token_id"]]

    def read(self, table: Table, row: Row, columns: Sequence[str]) -> Pair:
        source, ids = self._source.read(table, row, columns[:1]), self._target.read(table, row, columns[1:]).ids
        if self._end:  # Whisper writes a space before its first word.
            ids = [*self._target.bare_ids(f" {str(row[columns[1]]).strip()}"), *self._end]
        ids = [*self._start, *ids][: self._target.max_length]
        self.truncated = self._source.truncated + self._target.truncated
        return source, Tokens(ids, [0] * len(ids), ids)

    def arrays(self, items: Sequence[Pair]) -> dict[str, Array]:
        sources, targets = zip(*items)
        decoders = {_OF_DECODER + name: array for name, array in self._target.arrays(targets).items()}
        return self._source.arrays(sources) | decoders

    def tokens_to_learn(self, items: Sequence[Pair], ignored: int) -> Array:
        return self._target.padded([target.words for _, target in items], ignored)

    def length(self, item: Pair) -> int:
        return self._source.length(item[0]) + len(item[1].ids)

    def notes(self) -> list[str]:
        return [*self._source.notes(), *self._target.notes()]

    def files(self) -> dict[str, bytes]:
        return self._source.files() | self._target.files()


def _whispers_prompt(settings: dict[str, Any], language: str | None) -> list[int]:
    """The tokens that ask for a transcript in that language, without timestamps."""
    if "no_timestamps_token_id" not in settings:
        raise UsageError(f"Whisper's special tokens are in its {GENERATION}. Put that beside the model.")
    if not settings.get("is_multilingual"):
        return [settings["no_timestamps_token_id"]]
    codes = {name.strip("<|>"): token for name, token in settings["lang_to_id"].items()}
    if language not in codes:
        raise UsageError(f"this Whisper knows {list_names(codes)}. Say which is spoken, as in --language en.")
    return [codes[language], settings["task_to_id"]["transcribe"], settings["no_timestamps_token_id"]]
