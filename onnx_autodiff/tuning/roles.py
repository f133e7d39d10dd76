"""Which column plays which role."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from onnx_autodiff.data.rows import Table, key_of
from onnx_autodiff.errors import UsageError

FEATURES, LABEL = "features", "label"
# With the other names that they often have
_ROLES = {
    **dict.fromkeys(("text", "text_pair", "image", "anchor", "positive", "negative", "tokens", FEATURES), ()),
    **dict.fromkeys(("prompt", "completion", "audio"), ()),
    "messages": ("conversations",),
    LABEL: ("labels",),
    "tags": ("ner_tags",),
}
_INDEX = re.compile(r"unnamed:_\d+")  # As pandas writes it


class Roles:
    """`stored` are the columns that the model was tuned with. They come after those that the user names."""

    def __init__(self, settings: Iterable[str], stored: Mapping[str, Sequence[str]]) -> None:
        self._given: dict[str, list[str]] = {}
        for text in settings:
            role, _, name = text.partition("=")
            if key_of(role) not in _ROLES or not name:
                raise UsageError(f"--column takes ROLE=NAME, not '{text}'. The roles: {', '.join(_ROLES)}.")
            self._given[key_of(role)] = name.split(",") if key_of(role) == FEATURES else [name]
        self._stored, self.used = dict(stored), dict[str, list[str]]()

    @property
    def expected(self) -> list[str]:
        """The names by which a header is known. Two of the roles are too common as labels."""
        own = (
            name for role, others in _ROLES.items() for name in (role, *others) if role not in ("positive", "negative")
        )
        return [*own, *(name for names in (*self._given.values(), *self._stored.values()) for name in names)]

    def find(self, table: Table, role: str) -> list[str]:
        """Empty if there is none."""
        for name in self._given.get(role, ()):
            if name not in table:
                raise UsageError(f"{table.path} has no column '{name}'. Its columns: {_listed(table)}.")
        taken = {key_of(name) for names in self._given.values() for name in names}
        own = ([name] for name in (role, *_ROLES[role]) if name not in taken)
        choices = (self._given.get(role), self.used.get(role), self._stored.get(role), *own)
        found = next((list(names) for names in choices if names and all(name in table for name in names)), [])
        if found:
            self.used.setdefault(role, found)
        return found

    def need(self, table: Table, role: str) -> list[str]:
        if not (found := self.find(table, role)):
            raise UsageError(
                f"{table.path} has no column '{role}'. Its columns: {_listed(table)}. "
                f"Name one with --column {role}=NAME."
            )
        return found

    def features(self, table: Table, inputs: Sequence[str]) -> list[str]:
        """Those that are named like the inputs, or else all but the label. Every later file must have the same."""
        if found := self.find(table, FEATURES):
            return found
        if lacking := [name for name in self.used.get(FEATURES) or self._stored.get(FEATURES, ()) if name not in table]:
            raise UsageError(
                f"{table.path} lacks the column '{lacking[0]}'. Name the model's with --column features=a,b,c."
            )
        label = list(map(key_of, self.find(table, LABEL)))
        others = [name for name in table.columns if key_of(name) not in label and not _INDEX.fullmatch(key_of(name))]
        self.used[FEATURES] = list(inputs) if len(inputs) > 1 and all(name in table for name in inputs) else others
        if len(inputs) > 1 and self.used[FEATURES] != list(inputs):
            raise UsageError(
                f"the model takes {', '.join(inputs)}. Name their columns in that order with --column features=a,b,c."
            )
        return self.used[FEATURES]


def _listed(table: Table) -> str:
    return ", ".join(repr(name[:40]) for name in table.columns[:20]) + ", ..." * (len(table.columns) > 20) or "none"
