"""Tokenizing as the model's own files say."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.data.encoder import Encoder, Inputs
from onnx_autodiff.data.extras import importing
from onnx_autodiff.data.model_folders import CONFIG, TOKENIZER, ModelFolder
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.edits.module_names import GENAI_CONFIG
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph.names import TOKEN_MASK
from onnx_autodiff.graph.tensors import Array

_ROLES = {
    "mask": TOKEN_MASK,
    "types": re.compile(r"(token_type|segment|input_type)_ids(:\d+)?"),
    "positions": re.compile(r"position_ids(:\d+)?"),
    "ids": re.compile(r"input(_word)?_ids(:\d+)?"),
}
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")  # They count on from its id.
_NAMES_FOR_POSITIONS = ("max_position_embeddings", "n_positions", "max_target_positions")
_LENGTH_IF_UNKNOWN, _NO_LIMIT = 512, 10**6


@dataclass(frozen=True)
class Tokens:
    """`words` has the word that each token starts, or else -1."""

    ids: list[int]
    types: list[int]
    words: list[int]


class TextEncoder(Encoder[Tokens]):
    def __init__(
        self, model: ModelFolder, inputs: Inputs, max_length: int | None, *, takes_words: bool = False
    ) -> None:
        with importing("text", "tokenizing text"):
            import tokenizers

            if not tokenizers.__version__.startswith("0."):
                raise ImportError(name="a release of tokenizers before 1")
        if not (path := model.folder / TOKENIZER).is_file():
            raise FileError(f"there is no {TOKENIZER} beside {model.file}. Put the model's own there.")
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:
            raise FileError(f"cannot read {path}: {error}. Download it again.") from error
        config, own = model.settings(CONFIG), model.settings("tokenizer_config.json")
        self._model, self._roles = model, {name: _role_of(name, inputs) for name in inputs}
        self.can_pad = "mask" in self._roles.values()
        self._fixed = next((x.shape[1] for name, x in inputs.items() if self._roles[name] == "ids"), None)
        self.can_pad |= self._fixed is not None

        named = {**model.settings("special_tokens_map.json"), **own}.items()
        spelled = ((key, token.get("content") if isinstance(token, dict) else token) for key, token in named)
        self.named_tokens = {key: token for key, token in spelled if key.endswith("_token") and isinstance(token, str)}
        pad = self.named_tokens.get("pad_token")
        pads = (pad and tokenizer.token_to_id(pad), config.get("pad_token_id"), (tokenizer.padding or {}).get("pad_id"))
        self._pad: int = next((number for number in pads if isinstance(number, int) and number >= 0), 0)
        self._first_position = self._pad + 1 if config.get("model_type") in _POSITIONS_AFTER_PADDING else 0

        positions = next(filter(None, map(config.get, _NAMES_FOR_POSITIONS)), None)
        positions = positions or model.settings(GENAI_CONFIG).get("model", {}).get("context_length")
        most = min(filter(None, (self._fixed, positions and positions - self._first_position)), default=_NO_LIMIT)
        if max_length and max_length > most:
            raise UsageError(f"the model takes at most {most:,} tokens. Give a --max-length of no more.")
        limit = int(min(most, own.get("model_max_length") or _NO_LIMIT))
        self.max_length = max_length or (limit if limit < _NO_LIMIT else _LENGTH_IF_UNKNOWN)
        tokenizer.no_padding()  # As transformers does, whatever the file was saved with.
        tokenizer.enable_truncation(self.max_length)
        if takes_words and isinstance(tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
            tokenizer.pre_tokenizer.add_prefix_space = True  # Or each word would seem to continue the one before.

    def read(self, table: Table, row: Row, columns: Sequence[str]) -> Tokens:
        texts = [row[column] for column in columns]
        for column, text in zip(columns, texts):
            if isinstance(text, list | dict | bytes):
                raise row.fault(f"'{column}' holds a {type(text).__name__}, and must hold text")
        return self.tokens(row, *map(str, texts))

    def tokens(self, row: Row, text: str | list[str], pair: str | None = None) -> Tokens:
        try:
            encoding = self._tokenizer.encode(text, pair, is_pretokenized=isinstance(text, list))
        except Exception as error:
            raise row.fault(f"it cannot be tokenized: {error}. Correct the text") from error
        if not encoding.ids:
            raise row.fault("its text has no token. Remove the row")
        self.truncated += bool(encoding.overflowing)
        words = encoding.word_ids if isinstance(text, list) else []
        starts = [-1 if word in (None, before) else word for before, word in zip([None, *words], words)]
        return Tokens(encoding.ids, encoding.type_ids, starts)

    def spelled(self, item: Tokens) -> list[str]:
        """As the vocabulary has them."""
        return [self._tokenizer.id_to_token(token) or "" for token in item.ids]

    def bare_ids(self, text: str) -> list[int]:
        """Without the tokens that start and end a text."""
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def length(self, item: Tokens) -> int:
        return len(item.ids)

    def padded(self, rows: Sequence[Sequence[int]], fill: int) -> Array:
        array = np.full((len(rows), self._fixed or max(map(len, rows))), fill)
        for place, row in zip(array, rows):
            place[: len(row)] = row
        return array

    def arrays(self, items: Sequence[Tokens]) -> dict[str, Array]:
        first = self._first_position
        by_role = {
            "ids": self.padded([item.ids for item in items], self._pad),
            "mask": self.padded([[1] * len(item.ids) for item in items], 0),
            "types": self.padded([item.types for item in items], 0),
            "positions": self.padded([range(first, first + len(item.ids)) for item in items], max(first - 1, 0)),
        }
        return {name: by_role[role] for name, role in self._roles.items()}

    def check_suits(self, teacher: ModelFolder) -> None:
        theirs, ours = (model.settings(TOKENIZER).get("model", {}).get("vocab") for model in (teacher, self._model))
        if theirs not in (None, ours):
            raise UsageError("--teacher has another tokenizer, so it cannot share the model's inputs. Choose another.")

    def notes(self) -> list[str]:
        texts = "1 text was" if self.truncated == 1 else f"{self.truncated:,} texts were"
        return [f"{texts} truncated to {self.max_length:,} tokens. --max-length sets that."] * bool(self.truncated)

    def files(self) -> dict[str, bytes]:
        return self._model.tokenizer_files()


def _role_of(name: str, inputs: Inputs) -> str:
    def role(name: str) -> str | None:
        return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(name)), None)

    is_ids = [other for other in inputs if role(other) in (None, "ids")] == [name]
    if len(inputs[name].shape) != 2 or not (role(name) or is_ids) or name.startswith(("decoder", "encoder")):
        raise UsageError(
            f"the model takes '{name}', which cannot be made from text. Use `grad` and `fit`, with arrays."
        )
    return role(name) or "ids"
