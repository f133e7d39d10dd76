"""Reading every row once, before the first step: checked, encoded, and kept on disk."""

from __future__ import annotations

import hashlib
import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnx_autodiff.data.cells import Numbers, list_in, name_in
from onnx_autodiff.data.columns import ColumnEncoder
from onnx_autodiff.data.encoder import Encoder, Inputs
from onnx_autodiff.data.generation import GenerationEncoder
from onnx_autodiff.data.images import ImageEncoder
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.data.spill import Spill
from onnx_autodiff.data.tables import open_table
from onnx_autodiff.data.text import TextEncoder
from onnx_autodiff.data.transduction import PairEncoder
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.options.declare import PathLike, flag
from onnx_autodiff.options.tuning import CAUSAL_LM, DISTILL, EMBED, SEQ2SEQ, TAG, UNLABELLED, DataOptions
from onnx_autodiff.tuning.roles import LABEL, Roles
from onnx_autodiff.tuning.subject import Subject

Label = str | tuple[str, ...]

_SHOWN_BY = {"anchor": EMBED, "tags": TAG, "messages": CAUSAL_LM, "completion": CAUSAL_LM}
_OPTIONS_FOR = {
    "max_length": ("text", "audio"),
    "language": ("audio",),
    "normalize": ("image",),
    "image_size": ("image",),
}


@dataclass
class Examples:
    """Those of one file.

    Attributes:
        items: For each example, what the encoder made of each of its rows, and any tags of its words.
        keys: For each example, a hash of its first two items, which shows duplicates.
        places: Where each label or tag first occurs.
    """

    table: Table
    numbers: Numbers
    items: Spill[tuple[list[Any], tuple[str, ...]]] = field(default_factory=Spill)
    lengths: array[int] = field(default_factory=lambda: array("q"))
    keys: list[array[int]] = field(default_factory=lambda: [array("q"), array("q")])
    labels: list[Label] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)
    digest: str = ""

    def __len__(self) -> int:
        return len(self.items)


class Reader:
    """`task` is None for rows with a label, whose values decide it. `columns` are the roles' usual ones."""

    def __init__(
        self,
        subject: Subject,
        inputs: Inputs,
        data: PathLike,
        options: DataOptions,
        *,
        columns: Mapping[str, Sequence[str]],
        is_taught: bool = False,
    ) -> None:
        self._subject, self._options = subject, options
        self.roles = roles = Roles(options["column"], columns)
        self.table = table = self.open(data)
        shown = next((task for role, task in _SHOWN_BY.items() if roles.find(table, role)), None)
        if not (shown or roles.find(table, LABEL) or is_taught) and subject.generates:
            shown = CAUSAL_LM
        shown = SEQ2SEQ if subject.has_encoder else shown
        if shown and not options["task"] and roles.find(table, LABEL):
            raise UsageError(f"{table.path} has a label, and also the columns for {shown}. Choose with --task.")
        self.task = options["task"] or shown or (DISTILL if is_taught and not roles.find(table, LABEL) else None)
        if self.task == DISTILL and not is_taught:
            raise UsageError("--task distill needs a model to learn from. Give finetune a --teacher.")
        self.encoder = self._encoder(inputs)

    def open(self, data: PathLike) -> Table:
        return open_table(Path(data), self.roles.expected, self._options["encoding"])

    def read(self, table: Table) -> Examples:
        encoder, groups, digest = self.encoder, self._columns(table), hashlib.sha256()
        answer = [] if self.task in UNLABELLED else self.roles.need(table, "tags" if self.task == TAG else LABEL)
        examples = Examples(table, Numbers(table, [*answer, *groups[0] * isinstance(encoder, ColumnEncoder)]))
        for row in table.rows():
            if isinstance(encoder, TextEncoder) and self.task == TAG:
                words, tags = _tagged(row, groups[0][0], answer[0])
                items, label = [encoder.tokens(row, words)], None
            else:
                items, tags = [encoder.read(table, row, columns) for columns in groups], ()
                label = _label(row, answer[0]) if answer else None
            for name in tags or ([label] if isinstance(label, str) else label or ()):
                examples.places.setdefault(name, row.place)
            examples.items.append((items, tags))
            examples.lengths.append(max(map(encoder.length, items)))
            examples.labels += [] if label is None else [label]
            for keys, item in zip(examples.keys, items):
                keys.append(_hash(item))
            digest.update(repr((*(keys[-1:] for keys in examples.keys), label, tags)).encode())
        if not len(examples):
            raise FileError(f"{table.path} holds no examples. Give a row for each.")
        examples.digest = digest.hexdigest()[:16]
        return examples

    def _encoder(self, inputs: Inputs) -> Encoder[Any]:
        subject, options, kind = self._subject, self._options, self._subject.kind
        for name, wanted in _OPTIONS_FOR.items():
            if options.get(name) is not None and kind not in wanted:
                raise UsageError(f"{flag(name)} is not for a model of this kind ({kind}). Leave it out.")
        if (
            (self.table.path.is_dir() and kind != "image")
            or (self.task == TAG and kind != "text")
            or (self.task == CAUSAL_LM and not subject.generates)
            or (self.task == SEQ2SEQ) != subject.has_encoder
        ):
            takes = ", ".join(
                f"{name} {['?' if size is None else size for size in fed.shape]}" for name, fed in inputs.items()
            )
            raise UsageError(f"{self.table.path} does not fit the model, which takes {takes}. Choose another model.")
        length = options["max_length"] or subject.stored.get("max_length")
        if self.task == SEQ2SEQ:
            return PairEncoder(subject.folder, inputs, length, options["language"] or subject.stored.get("language"))
        if kind == "text":
            if self.task == CAUSAL_LM:
                return GenerationEncoder(
                    subject.folder, inputs, length, takes_chats=bool(self.roles.find(self.table, "messages"))
                )
            return TextEncoder(subject.folder, inputs, length, takes_words=self.task == TAG)
        if kind == "image":
            return ImageEncoder(subject.folder, inputs, options["normalize"], options["image_size"])
        return ColumnEncoder(inputs)

    def _columns(self, table: Table) -> list[list[str]]:
        """For each row that an example takes in a batch."""
        roles, kind = self.roles, self._subject.kind
        if self.task == EMBED:
            return list(
                filter(
                    None, (roles.need(table, "anchor"), roles.need(table, "positive"), roles.find(table, "negative"))
                )
            )
        if self.task == SEQ2SEQ and kind == "audio":
            return [[*roles.need(table, "audio"), *(roles.find(table, "completion") or roles.need(table, "text"))]]
        if self.task == SEQ2SEQ:
            return [[*roles.need(table, "prompt"), *roles.need(table, "completion")]]
        if self.task == CAUSAL_LM:
            if "messages" not in roles.used and (completion := roles.find(table, "completion")):
                return [[*roles.need(table, "prompt"), *completion]]
            return [roles.need(table, "messages" if "messages" in roles.used else "text")]
        if self.task == TAG:
            return [roles.need(table, "tokens")]
        if kind == "table":
            return [roles.features(table, list(self._subject.inputs))]
        pair = (roles.need if "text_pair" in roles.used else roles.find)(table, "text_pair") if kind == "text" else []
        return [[*roles.need(table, kind), *pair]]


def _label(row: Row, column: str) -> Label:
    if (several := list_in(row[column])) is None:
        return sys.intern(name_in(row[column], row, column))
    return tuple(sys.intern(name_in(cell, row, column)) for cell in several)


def _tagged(row: Row, *columns: str) -> tuple[list[str], tuple[str, ...]]:
    words, tags = (str(row[column]).split() if (cells := list_in(row[column])) is None else cells for column in columns)
    if len(words) != len(tags) or not words or None in words:
        raise row.fault(f"it has {len(words)} tokens and {len(tags)} tags. Give a tag for each token, and no empty one")
    return list(map(str, words)), tuple(name_in(tag, row, columns[1]) for tag in tags)


def _hash(item: Any) -> int:
    """An image counts by its contents, wherever it lies."""
    item = tuple(map(_hash, item)) if isinstance(item, tuple) else item
    content = (
        Path(item).read_bytes() if isinstance(item, str) else item.tobytes() if isinstance(item, np.ndarray) else item
    )
    return int.from_bytes(
        hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).digest()[:7]
    )
