"""Declaring an option, and checking what a caller gives against that declaration.

A set of options is a TypedDict, and each entry is annotated with an `Option`. Type checkers read the keywords from
it. The command line, the docstrings, the manual's tables and the stored metadata are made from it.
"""

from __future__ import annotations

import functools
import inspect
import math
import os
import reprlib
import textwrap
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeVar

from onnx_autodiff.errors import UsageError

PathLike = str | os.PathLike[str]
Sizes = Sequence[str] | Mapping[str, int]
Shapes = Sequence[str] | Mapping[str, Sequence[int]]
Settings = Sequence[str] | Mapping[str, str | int]
Factors = Sequence[str] | Mapping[str, float]
Losses = Sequence[str | Callable[..., Any]] | Callable[..., Any]
Numbers = str | Sequence[float]

_Options = TypeVar("_Options")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Limit(NamedTuple):
    words: str
    holds: Callable[[Any], bool]


class Need(NamedTuple):
    """Another option, without which this one would have no effect."""

    option: str
    words: str


def between(low: float, high: float) -> Limit:
    return Limit(f"from {low} to {high}", lambda number: low <= number <= high)


NOT_NEGATIVE = Limit("a number, 0 or more", lambda number: 0 <= number <= 1e30)
POSITIVE = Limit("more than 0", lambda number: 0 < number < math.inf)
WHOLE = Limit("0 or more", lambda number: number >= 0)
COUNT = Limit("1 or more", lambda number: number >= 1)


@dataclass(frozen=True)
class Option:
    """Without a `default`, a switch is off, a list is empty, and anything else is None.

    Attributes:
        stored: Its name in a written model's metadata. This is file format, and must never change.
        name: Its keyword. That and its `type` come from the entry that it annotates.
    """

    help: str
    metavar: str = ""
    default: Any = None
    choices: Collection[str] = ()
    limit: Limit | None = None
    needs: Need | None = None
    stored: str | None = None
    is_python_only: bool = False
    name: str = ""
    type: Any = None

    @property
    def repeats(self) -> bool:
        return self.type in _LISTS

    @property
    def description(self) -> str:
        default = f"{self.default:g}" if isinstance(self.default, float) else self.default
        return self.help if self.default in (None, ()) or self.type is bool else f"{self.help} Default: {default}."

    def checked(self, given: object) -> Any:
        """None stands for the default. A value may be given as it is typed on the command line."""
        if given is None:
            return self.default
        convert, expected = _CONVERSIONS.get(self.type) or _by_class(self.type)
        try:
            value = convert(given)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{flag(self.name)} takes {expected}, not {reprlib.repr(given)}.") from error
        if self.choices and value not in self.choices:
            raise UsageError(f"{flag(self.name)} is one of {', '.join(self.choices)}, not '{value}'.")
        if self.limit is not None and not self.limit.holds(value):
            raise UsageError(f"{flag(self.name)} must be {self.limit.words}, not {given}.")
        return value


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@functools.cache
def declared(kind: type) -> dict[str, Option]:
    options = {}
    for name, annotation in typing.get_type_hints(kind, include_extras=True).items():
        given, option = typing.get_args(annotation)
        held = next((known for known in _CONVERSIONS if given in (known, known | None)), given)
        empty = False if held is bool else () if held in _LISTS else None
        options[name] = replace(
            option, name=name, type=held, default=empty if option.default is None else option.default
        )
    return options


def filled(kind: type[_Options], given: Mapping[str, object], taken: type | None = None) -> _Options:
    """Every option of `kind`, checked, with defaults for those not given. Only the `taken` ones may be given."""
    whole: type = kind
    for name in given:
        if name not in (known := declared(taken or whole)):
            raise UsageError(f"there is no option '{name}'. The options: {', '.join(known)}.")
    return kind(**{name: option.checked(given.get(name)) for name, option in declared(whole).items()})


def check_callback(name: str, given: object) -> None:
    if given is not None and not callable(given):
        raise UsageError(f"`{name}` takes a function, not {reprlib.repr(given)}.")


def changed(kind: type, values: Mapping[str, object]) -> list[Option]:
    """The options that are not at their defaults."""
    return [option for name, option in declared(kind).items() if values[name] != option.default]


def documented(kind: type) -> Callable[[_Function], _Function]:
    """Spell out a function's `**options`, in its signature and at the end of its docstring."""

    def spell_out(function: _Function) -> _Function:
        signature, options = inspect.signature(function), declared(kind).values()
        own, hints = list(signature.parameters.values())[:-1], typing.get_type_hints(kind)
        keywords = [
            inspect.Parameter(o.name, inspect.Parameter.KEYWORD_ONLY, default=o.default, annotation=hints[o.name])
            for o in options
            if o.name not in signature.parameters
        ]
        entries = (
            f"{o.name}: {'One of ' + ', '.join(o.choices) + '. ' if o.choices else ''}{o.description}" for o in options
        )
        lines = (textwrap.fill(entry, 116, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries)
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Keyword Args:", *lines])
        function.__dict__["__signature__"] = signature.replace(parameters=[*own, *keywords])
        return function

    return spell_out


def _only(*types: type) -> Callable[[Any], Any]:
    def same(value: Any) -> Any:
        if not isinstance(value, types):
            raise TypeError
        return value

    return same


def _by_class(annotation: Any) -> tuple[Callable[[Any], Any], str]:
    kinds = typing.get_args(annotation) if typing.get_origin(annotation) in (typing.Union, UnionType) else [annotation]
    classes = [typing.get_origin(kind) or kind for kind in kinds if kind is not NoneType]
    return _only(*classes), " or ".join(f"a {kind.__name__}" for kind in classes if kind is not os.PathLike)


def _strings(value: Any, separator: str = "") -> tuple[str, ...]:
    """With a `separator`, a mapping may stand for the strings that join its keys to its sizes."""
    if isinstance(value, Mapping):
        if not separator:
            raise TypeError
        spelled = (",".join(map(str, v)) if isinstance(v, list | tuple) else v for v in value.values())
        return tuple(f"{key}{separator}{sizes}" for key, sizes in zip(value, spelled))
    items = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(_only(str)(os.fspath(item)) for item in items)


def _losses(value: Any) -> tuple[str | Callable[..., Any], ...]:
    items = [value] if callable(value) or isinstance(value, str | os.PathLike | Mapping) else value
    return tuple(item if callable(item) else _only(str)(os.fspath(item)) for item in items)


def _numbers(value: Any) -> str | tuple[float, ...]:
    """A word stays as it is."""
    if isinstance(value, str) and value.isalpha():
        return value
    return tuple(map(float, value.split(",") if isinstance(value, str) else value))


def _pair(value: Any) -> tuple[float, float]:
    first, second = map(float, value.split(",") if isinstance(value, str) else value)
    return first, second


_LISTS: dict[Any, str] = {Sequence[str]: "", Sequence[PathLike]: "", Shapes: ":", Losses: ""}
_LISTS |= dict.fromkeys((Sizes, Settings, Factors), "=")
_CONVERSIONS: dict[Any, tuple[Callable[[Any], Any], str]] = {
    **{
        kind: (functools.partial(_strings, separator=separator), "a list of strings, as on the command line")
        for kind, separator in _LISTS.items()
    },
    Losses: (_losses, "a list of strings or functions"),
    Numbers: (_numbers, "numbers, such as 1,2.5"),
    PathLike: (_only(str, os.PathLike), "a path"),
    tuple[float, float]: (_pair, "two numbers, such as 0.9,0.999"),
    float: (lambda value: float(str(value) if isinstance(value, bool) else value), "a number"),
    int: (lambda value: int(str(value)), "a whole number"),
    bool: (lambda value: bool((False, True).index(value)), "True or False"),
    str: (_only(str), "a string"),
}
