"""What an edit is, and making a derived model's edits again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import onnx_ir as ir

from onnx_autodiff.edits.adapters import Adapters
from onnx_autodiff.edits.caches import EmptyCaches
from onnx_autodiff.edits.dropouts import Dropouts
from onnx_autodiff.edits.head import Head
from onnx_autodiff.edits.latent import Latent
from onnx_autodiff.edits.untie import Untie
from onnx_autodiff.errors import FileError


class Edit(Protocol):
    """A change to a source at its own opset. Its fields are its record, so their names are file format."""

    def apply(self, source: ir.Model) -> object: ...


_KINDS: dict[str, type[Edit]] = {
    "head": Head,
    "latent": Latent,
    "untie": Untie,
    "dropouts": Dropouts,
    "empty caches": EmptyCaches,
    "adapters": Adapters,
}


def records_of(edits: Iterable[Edit]) -> list[dict[str, Any]]:
    names = {kind: name for name, kind in _KINDS.items()}
    return [{"edit": names[type(edit)], **vars(edit)} for edit in edits]


def replay(records: Iterable[Mapping[str, Any]], source: ir.Model) -> None:
    for record in records:
        try:
            edit = _KINDS[record["edit"]](**{name: field for name, field in record.items() if name != "edit"})
        except (KeyError, TypeError) as error:
            raise FileError(f"the model records an unknown edit ({error!r}). Derive it again, or upgrade.") from error
        edit.apply(source)
