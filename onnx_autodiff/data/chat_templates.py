"""Rendering a conversation with a model's own chat template, and finding the assistant's part of the text."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from onnx_autodiff.data.extras import importing
from onnx_autodiff.data.model_folders import CHAT_TEMPLATE, ModelFolder
from onnx_autodiff.errors import FileError

Message = Mapping[str, Any]
Span = tuple[int, int]

ASSISTANT = "assistant"
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Unicode keeps these out of all text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")


class ChatTemplate:
    """It comes from a user's file, so it runs in Jinja's sandbox, with what transformers offers it."""

    def __init__(self, source: str, tokens: Mapping[str, str], subject: object) -> None:
        with importing("text", "rendering a chat template"):
            import jinja2.sandbox
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters |= {"tojson": _as_json, "generated": lambda text: f"{_OPEN}{text}{_CLOSE}"}
        environment.globals |= {**tokens, "raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generated"), source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise FileError(f"cannot read the chat template in {subject}: {error}. Download it again.") from error

    @classmethod
    def of(cls, model: ModelFolder, tokens: Mapping[str, str]) -> ChatTemplate | None:
        file, stored = model.folder / CHAT_TEMPLATE, model.settings("tokenizer_config.json").get("chat_template")
        if isinstance(stored, list):
            stored = next((entry["template"] for entry in stored if entry["name"] == "default"), None)
        source = file.read_text(encoding="utf-8") if file.is_file() else stored
        return cls(source, tokens, model.folder) if source else None

    def rendered(self, messages: Sequence[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """The text, and where each of the assistant's turns lies. A span may lack the token that ends its turn.

        It raises whatever the template does.
        """

        def render(some: Sequence[Message], *, prompts: bool = False) -> str:
            return self._template.render(messages=some, tools=tools, add_generation_prompt=prompts)

        text, turns = (
            render(messages),
            [index for index, message in enumerate(messages) if message["role"] == ASSISTANT],
        )
        if _OPEN in text:
            return _unmarked(text)
        bounds = [
            (render(messages[:turn], prompts=True), render(messages[: turn + 1]).rstrip()) for turn in turns if turn
        ]
        if len(bounds) == len(turns) and all(text.startswith(start) and text.startswith(end) for start, end in bounds):
            return text, [(len(start), len(end)) for start, end in bounds]
        return text, _spans_by_marking(text, messages, render)


def _spans_by_marking(text: str, messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> list[Span]:
    """Some templates write a turn differently once another follows it."""

    def marked(message: Message) -> Message:
        content = re.sub(
            r"\S.*\S|\S", lambda words: _OPEN + words[0] + _CLOSE, message["content"], count=1, flags=re.DOTALL
        )
        return {**message, "content": content}

    again, spans = _unmarked(render([marked(m) if m["role"] == ASSISTANT else m for m in messages]))
    if again != text or len(spans) != sum(message["role"] == ASSISTANT for message in messages):
        raise ValueError("it does not show which text is the assistant's")
    return spans


def _unmarked(text: str) -> tuple[str, list[Span]]:
    found = enumerate(re.finditer(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", text))
    spans = [(match.start() - 2 * index, match.end() - 2 * index - 2) for index, match in found]
    return text.replace(_OPEN, "").replace(_CLOSE, ""), spans


def _as_json(item: Any, ensure_ascii: bool = False, **settings: Any) -> str:
    """Jinja's own would escape the text for HTML."""
    return json.dumps(item, ensure_ascii=ensure_ascii, **settings)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
