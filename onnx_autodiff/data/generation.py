"""Texts, completions and chats as tokens, each marked for whether a language model should learn to write it."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_autodiff.data.cells import list_in
from onnx_autodiff.data.chat_templates import ASSISTANT, ChatTemplate, Message, Span
from onnx_autodiff.data.encoder import Inputs
from onnx_autodiff.data.model_folders import ModelFolder
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.data.text import TextEncoder, Tokens
from onnx_autodiff.errors import FileError
from onnx_autodiff.graph.tensors import Array

_SPEAKERS = {"human": "user", "gpt": ASSISTANT}  # As ShareGPT's files call them


class GenerationEncoder(TextEncoder):
    """It reads one column of text or of messages, or the two of a prompt and a completion.

    An item's `words` holds each token that is to be learnt, and -1 for the others.
    """

    def __init__(self, model: ModelFolder, inputs: Inputs, max_length: int | None, *, takes_chats: bool) -> None:
        super().__init__(model, inputs, max_length)
        self._special = {
            number for number, token in self._tokenizer.get_added_tokens_decoder().items() if token.special
        }
        self._takes_chats = takes_chats
        self._tokenizer.no_truncation()

    @functools.cached_property
    def _template(self) -> ChatTemplate | None:
        return ChatTemplate.of(self._model, self.named_tokens)

    def read(self, table: Table, row: Row, columns: Sequence[str]) -> Tokens:
        cells = [row[column] for column in columns]
        lists = [_messages(cell, row) for cell in cells]
        if self._takes_chats and not all(lists):
            raise row.fault(f"'{columns[0]}' is no list of messages. Give each message a role and a content")
        if any(lists) or (len(cells) == 2 and self._template):
            roles = ("user", ASSISTANT)
            messages = [own or [{"role": role, "content": str(cell)}] for own, role, cell in zip(lists, roles, cells)]
            ids, learnt = self._chat(
                [message for own in messages for message in own], row, skipped=len(messages[0]) * (len(cells) - 1)
            )
        else:
            ids, learnt = self._plain(*map(str, cells))
        self.truncated += len(ids) > self.max_length
        ids = ids[: self.max_length]
        if not any(learnt[1 : len(ids)]):
            raise row.fault("its first tokens hold nothing to learn. Give it an answer, or a larger --max-length")
        return Tokens(ids, [0] * len(ids), [token if counts else -1 for token, counts in zip(ids, learnt)])

    def tokens_to_learn(self, items: Sequence[Tokens], ignored: int) -> Array:
        labels = self.padded([item.words for item in items], -1)
        return np.where(labels < 0, ignored, labels)

    def _plain(self, *parts: str) -> tuple[list[int], list[bool]]:
        """The last part is learnt, and so is the token that ends the text."""
        encoding, start = self._tokenizer.encode("".join(parts)), len("".join(parts[:-1]))
        ids, learnt = encoding.ids, [end > start for _, end in encoding.offsets]
        if (last := self._tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))) is None:
            return ids, learnt
        kept = len(ids) - (ids[-1:] == [last])
        return [*ids[:kept], last], [*learnt[:kept], True]

    def _chat(self, messages: list[Message], row: Row, *, skipped: int) -> tuple[list[int], list[bool]]:
        """The turns among the first `skipped` messages belong to a prompt."""
        if self._template is None:
            raise FileError(
                f"{self._model.folder} has no chat template. Give rows of text, or of prompt and completion."
            )
        try:
            text, spans = self._template.rendered(messages, row.cells.get("tools"))
        except Exception as error:
            raise row.fault(
                f"the model's chat template fails on it: {str(error).rstrip('.')}. Correct the row"
            ) from error
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        learnt = [False] * len(encoding.ids)
        for span in spans[sum(message["role"] == ASSISTANT for message in messages[:skipped]) :]:
            for index in self._turn(span, encoding.ids, encoding.offsets, text):
                learnt[index] = True
        return encoding.ids, learnt

    def _turn(self, span: Span, ids: list[int], offsets: list[Span], text: str) -> range:
        """Its tokens, up to the special one that ends it."""
        inside = [index for index, (start, end) in enumerate(offsets) if end > span[0] and start < span[1]]
        if not inside:
            return range(0)
        solid = [index for index in range(inside[0], len(ids)) if text[slice(*offsets[index])].strip()]
        last = max((index for index in solid if index <= inside[-1]), default=inside[0])
        following = next((index for index in solid if index > inside[-1]), inside[-1])
        ends_later = ids[last] not in self._special and ids[following] in self._special
        return range(inside[0], (following if ends_later else inside[-1]) + 1)


def _messages(cell: Any, row: Row) -> list[Message] | None:
    """None for a text."""
    if isinstance(cell, str) and cell.startswith("[{"):
        with contextlib.suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, str) and not (cell.startswith("[{") and list_in(cell)):
        return None
    if (entries := list_in(cell)) is None:
        return None
    if not entries or not all(isinstance(entry, dict) and ({"role", "from"} & entry.keys()) for entry in entries):
        raise row.fault("a message has no role. Give each a role and a content")
    if any(all(entry.get(key) is None for key in ("content", "value", "tool_calls")) for entry in entries):
        raise row.fault("a message has no content. Fill it in, or remove the row")
    return [
        {"role": _SPEAKERS.get(entry["from"], entry["from"]), "content": entry.get("value")}
        if "role" not in entry
        else {key: value for key, value in entry.items() if value is not None}  # Parquet gives each message every key.
        for entry in entries
    ]
