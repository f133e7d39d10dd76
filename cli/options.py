"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from onnx_autodiff.transforms.options import STRATEGIES, TARGETS, WEIGHT_MODES

_Command = TypeVar("_Command", bound=Callable[..., Any])

FILE = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def _repeating(flag: str, metavar: str, text: str) -> Callable[[_Command], _Command]:
    return click.option(flag, multiple=True, metavar=metavar, help=f"{text} Repeats.")


def grad_options(command: _Command) -> _Command:
    """The options that choose what is differentiated, passed on under the names that `ad.grad` takes."""
    options: list[Callable[[_Command], _Command]] = [
        _repeating("--wrt", "SELECTOR", "Differentiate by these: a name, a glob, @weights (the default) or @inputs."),
        _repeating("--freeze", "SELECTOR", "Take these out of --wrt."),
        _repeating("--of", "NAME", "The outputs or inner values to differentiate. Default: every float output."),
        _repeating("--stop-gradient", "SELECTOR", "Treat these values as constants."),
        _repeating("--expose", "SELECTOR", "Return these inner values as outputs too."),
        click.option("--allow-zero", is_flag=True, help="Give zeros for a named --wrt that no gradient reaches."),
        click.option("--straight-through", is_flag=True, help="Let rounding and quantizing pass the gradient on."),
        click.option(
            "--weights",
            type=click.Choice(WEIGHT_MODES),
            default="embedded",
            show_default=True,
            help="Leave the differentiated weights in the file, or make them inputs.",
        ),
        click.option(
            "--stitch",
            type=click.Choice(STRATEGIES),
            default=STRATEGIES[0],
            show_default=True,
            help="Whether a subgraph's inner values are saved for the backward pass, or recomputed.",
        ),
        click.option(
            "--target",
            type=click.Choice(TARGETS),
            default=TARGETS[0],
            show_default=True,
            help="The runtime to write for.",
        ),
        _repeating("--rules", "FILE.py", "Run this file, which registers rules with ad.gradient_rule."),
        _repeating("--dim", "NAME=N", "Fix a symbolic size."),
        _repeating("--input-shape", "NAME:2,3", "Fix an input's shape."),
    ]
    for option in reversed(options):
        command = option(command)
    return command
