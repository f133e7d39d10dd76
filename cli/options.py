"""The command line's form of the declared options."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from onnx_autodiff.options.declare import Option, declared, flag

_Command = TypeVar("_Command", bound=Callable[..., Any])

FILE = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on standard output.")


def flags_of(kind: type, required: Container[str] = (), first: Sequence[type] = ()) -> Callable[[_Command], _Command]:
    """They hand on the text as it was typed, which the library then checks as it does any keyword.

    The help lists the options of the `first` kinds before the others.
    """
    options = {name: option for part in (*first, kind) for name, option in declared(part).items()}

    def decorate(command: _Command) -> _Command:
        for option in reversed([option for option in options.values() if not option.is_python_only]):
            command = _flag(option, option.name in required)(command)
        return command

    return decorate


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


def _flag(option: Option, is_required: bool) -> Callable[[_Command], _Command]:
    name, text = flag(option.name), option.description + " Repeats." * option.repeats
    if option.type is bool:
        return click.option(
            f"{name}/--no-{name[2:]}" if option.default else name, is_flag=True, default=None, help=text
        )
    metavar = option.metavar or "|".join(option.choices) or ("N" if option.type is int else "F")
    names = ["-o", name] if option.name == "output" else [name]
    return click.option(*names, metavar=metavar, multiple=option.repeats, required=is_required, help=text)


def default_output(model: Path, suffix: str) -> Path:
    """Beside the model's file or folder."""
    place = model.resolve() if model.name in ("", "..") else model
    return place.with_name(f"{place.name if place.is_dir() else place.stem}.{suffix}.onnx")
