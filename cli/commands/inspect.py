"""`onnx-autodiff inspect`"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx_autodiff.options.transforms import TARGETS, GradOptions, options_for

from ..options import FILE, flags_of, given, json_option
from ..render import counted, print_heading, print_json, print_line, print_rows, print_warnings, type_and_shape

if TYPE_CHECKING:
    from onnx_autodiff.api.inspect import Inspection
    from onnx_autodiff.targets.kernels.fallbacks import Fallback

_SHOWN = 30
_MORE = " (--all lists each one)"


@click.command()
@click.argument("model", type=FILE)
@flags_of(GradOptions)
@click.option("--all", "show_all", is_flag=True, help="List every weight, inner value and node, without grouping.")
@json_option
def inspect(model: Path, show_all: bool, as_json: bool, **options: Any) -> None:
    """Show what can be selected in MODEL, and what blocks its gradient."""
    from onnx_autodiff.api.inspect import inspect

    report = inspect(model, **given(options))
    print_warnings(report.warnings)
    if as_json:
        print_json(report)
        return
    print_line(f"{model}: opset {report.opset}, {counted(sum(report.operators.values()), 'node')}", "bold")
    for heading, infos in (("Inputs", report.inputs), ("Outputs", report.outputs)):
        print_heading(heading)
        _print_table([(info.name, type_and_shape(info)) for info in infos], show_all)
    _print_weights(report, show_all)
    print_heading(f"Inner values ({len(report.values):,})")
    rows = [(info.name, type_and_shape(info), info.operator) for info in report.values]
    if show_all or len(rows) <= _SHOWN:
        print_rows(rows)
    else:
        print_rows([*rows[:3], ("...", "", ""), *rows[-5:]])
        print_line(f"  {_MORE.strip()}")
    settings = options_for("grad", options)
    _print_subgraphs(report, settings["stitch"], show_all)
    if not report.blockers:
        _print_fallbacks(report, settings["target"], show_all)
    if report.saved_bytes is not None:
        print_heading(f"The backward pass keeps about {report.saved_bytes / 1e6:,.1f} MB of activations.")
    elif not report.blockers:
        print_heading("To estimate the saved activations, fix the sizes with --dim or --input-shape.")
    print_heading(f"Blockers ({len(report.blockers):,})" if report.blockers else "Nothing blocks the gradient.")
    for blocker in report.blockers:
        print_line(f"  - {blocker}")


def _print_subgraphs(report: Inspection, strategy: str, show_all: bool) -> None:
    if report.subgraphs:
        print_heading(f"Subgraphs ({len(report.subgraphs):,}), stitched by {strategy}")
    for entry in report.subgraphs:
        print_line(f"  {entry.graph}")
        for verb, names in (("saves", entry.saved), ("recomputes", entry.recomputed)):
            shown = names if show_all else names[:4]
            more = f" and {len(names) - len(shown):,} more" if len(shown) < len(names) else ""
            print_line(f"    {verb:10}  {', '.join(shown) or 'nothing'}{more}")


def _print_fallbacks(report: Inspection, target: str, show_all: bool) -> None:
    from onnx_autodiff.targets.target import target_named

    for table in target_named(target).kernels:
        entries = [entry for entry in report.fallbacks if entry.runtime == table.name]
        count, runtime = sum(len(entry.nodes) for entry in entries), f"{table.name} ({table.version})"
        fate = f"{counted(count, 'node') if count else 'no node'} would "
        fate += "fall back to the CPU" if table.has_cpu else "keep the model from loading"
        if target != TARGETS[0] or show_all:
            print_heading(f"On {runtime}, {fate}{':' if count else '.'}")
            print_rows(_fallback_row(entry, show_all) for entry in entries)
        elif count:  # Most users of the default target run on a CPU.
            print_heading(f"On {table.name}, {fate}{_MORE}.")


def _fallback_row(entry: Fallback, show_all: bool) -> list[str]:
    names = list(dict.fromkeys(entry.nodes))
    shown = ", ".join(names) if show_all or len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
    owner = f"added for {shown}" if entry.added else f"the source's {shown}"
    return [f"{len(entry.nodes):,} x", entry.operator, entry.reason, owner]


def _print_weights(report: Inspection, show_all: bool) -> None:
    chosen = [info for info in report.weights if info.skipped is None]
    print_heading(f"Weights ({len(chosen):,}, with {counted(sum(info.elements or 0 for info in chosen), 'parameter')})")
    # An exporter's `val_90` says nothing, but the module that uses it does.
    modules = [info.module if info.module and info.module not in info.name else "" for info in chosen]
    _print_table([(info.name, type_and_shape(info), module) for info, module in zip(chosen, modules)], show_all)
    if skipped := [info for info in report.weights if info.skipped is not None]:
        print_heading(f"Other stored tensors ({len(skipped):,})")
        rows = [(info.name, type_and_shape(info), info.skipped or "") for info in skipped if show_all or info.shape]
        _print_table(rows, show_all)
        if len(rows) < len(skipped):
            print_line(f"  {counted(len(skipped) - len(rows), 'scalar constant')}")


def _print_table(rows: Sequence[Sequence[str]], show_all: bool) -> None:
    if show_all or len(rows) <= _SHOWN // 2:
        print_rows(rows)
    else:
        print_rows(_grouped(rows), _SHOWN, _MORE)


def _grouped(rows: Iterable[Sequence[str]]) -> Iterator[list[str]]:
    """One row for those that differ only in the numbers of their names, such as a weight of every layer."""
    groups: dict[tuple[str, ...], list[Sequence[str]]] = defaultdict(list)
    for name, shape, *rest in rows:
        groups[(shape, *(re.sub(r"\d+", "0", cell) for cell in (name, *rest)))].append((name, shape, *rest))
    for group in groups.values():
        yield [f"{len(group)} x" if len(group) > 1 else "", *map(_as_glob, zip(*group))]


def _as_glob(cells: Sequence[str]) -> str:
    pieces = zip(*(re.split(r"(\d+)", cell) for cell in cells))
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)
