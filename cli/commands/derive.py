"""`onnx-autodiff grad`, `jvp`, `hvp`, `jacobian`, `hessian`, `laplacian` and `vjp`"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx_autodiff.options.transforms import TAKEN_BY, SplitOptions

from ..options import FILE, default_output, flags_of, given, json_option
from ..render import (
    counted,
    print_caveat,
    print_heading,
    print_json,
    print_line,
    print_rows,
    print_warnings,
    type_and_shape,
)
from .verify import print_report, verify_with_progress

if TYPE_CHECKING:
    from onnx_autodiff.graph.load import ModelLike
    from onnx_autodiff.pipeline.summary import Summary, ValueInfo
    from onnx_autodiff.verification.report import Report

_SHOWN = 4
_STATE = ("weight", "statistic", "optimizer state", "constant")
_ONE_FOR_EACH_WEIGHT = (*_STATE, "gradient", "next state", "observed statistic")
_MEANINGS = {
    "seed": "seed: the gradient of your loss for this output",
    "tangent seed": "the direction in which this value moves",
    "step applied": "false if the gradients were not finite",
    "next state": "feed it back in the next step",
    **dict.fromkeys(_STATE, "starts from the state file"),
}


def writing_command(name: str, options_kind: type, default: str) -> Callable[[Callable[..., None]], click.Command]:
    """With the options that every command has which writes a model."""

    def decorate(function: Callable[..., None]) -> click.Command:
        function = click.option("--verify", is_flag=True, help="Verify the result, and write it only if it passes.")(
            json_option(function)
        )
        output = click.option("-o", "--output", type=FILE, help=f"The file to write. Default: {default} beside MODEL.")
        return click.command(name)(click.argument("model", type=FILE)(output(flags_of(options_kind)(function))))

    return decorate


def verified(model: ModelLike, derived: Any, rules: Any, *, as_json: bool) -> Report:
    report = verify_with_progress(model, derived, rules=rules)
    if report.status != "pass" and not as_json:
        print_report(report)
    report.raise_for_failure()
    return report


def print_result(summary: Summary, files: list[Path], report: Report | None, *, as_json: bool, **more: object) -> None:
    if as_json:
        print_json(
            {"files": list(map(str, files)), **vars(summary), "verification": report and report.to_json(), **more}
        )
        return
    _print_summary(summary, files)
    if report is not None:
        print_heading(f"Verified {counted(len(report.gradients), 'gradient')} against differences of the source.")


def _command(name: str, options_kind: type, text: str) -> click.Command:
    def command(
        model: Path, output: Path | None, verify: bool, as_json: bool, split: bool = False, **options: Any
    ) -> None:
        from onnx_autodiff.graph.outputs import check_destination
        from onnx_autodiff.graph.save import save
        from onnx_autodiff.pipeline.commands import derive
        from onnx_autodiff.training.split import save_halves, split_step

        if output is not None:
            check_destination(output, [model])
        derived, summary = derive(name, model, given(options))
        halves = split_step(derived) if split else None
        print_warnings(summary.warnings)
        report = verified(model, derived, options["rules"], as_json=as_json) if verify else None
        output = output or default_output(model, name)
        files = save(derived, output) if halves is None else save_halves(*halves, output)
        print_result(summary if halves is None else summary.with_interface(halves[0]), files, report, as_json=as_json)
        print_caveat(None if as_json else options["target"])

    command.__doc__ = text
    return writing_command(name, options_kind, f"<stem>.{name}.onnx")(command)


grad = _command("grad", SplitOptions, "Write MODEL with its gradients appended.")
jvp = _command("jvp", TAKEN_BY["jvp"], "Write MODEL with its outputs' tangents (forward mode).")
hvp = _command("hvp", TAKEN_BY["hvp"], "Write MODEL with a Hessian-vector product.")
jacobian = _command("jacobian", TAKEN_BY["jacobian"], "Write MODEL with its Jacobians.")
hessian = _command("hessian", TAKEN_BY["hessian"], "Write MODEL with its Hessians.")
laplacian = _command("laplacian", TAKEN_BY["laplacian"], "Write MODEL with the traces of its Hessians.")


@writing_command("vjp", TAKEN_BY["vjp"], "<stem>.forward.onnx and <stem>.backward.onnx")
def vjp(model: Path, output: Path | None, verify: bool, as_json: bool, **options: Any) -> None:
    """Write a forward and a backward model of MODEL, for a loss that is computed elsewhere."""
    from onnx_autodiff.derivatives.halves import files_for_halves, halves_of
    from onnx_autodiff.graph.save import save_together
    from onnx_autodiff.pipeline.commands import derive

    whole, summary = derive("vjp", model, given(options))
    print_warnings(summary.warnings)
    halves = halves_of(whole)
    report = verified(model, halves, options["rules"], as_json=as_json) if verify else None
    files = save_together(dict(zip(files_for_halves(output or default_output(model, "forward")), halves)))
    saved = [info for info in summary.with_interface(halves[0]).outputs if info.role == "saved"]
    summary.notes.append(f"The forward model gives {counted(len(saved), 'more output')}, which the backward one takes.")
    print_result(summary, files, report, as_json=as_json, saved=saved)
    print_caveat(None if as_json else options["target"])


def _print_summary(summary: Summary, files: list[Path]) -> None:
    print_line(f"Wrote {', '.join(map(str, files))}", "bold green")
    print_line(f"Differentiated {_some([info.name for info in summary.of])} by {_tally(summary.wrt)}.")
    for note in summary.notes:
        print_line(note)
    if summary.skipped:
        print_heading("Skipped")
        by_reason = defaultdict(list)
        for entry in summary.skipped:
            by_reason[entry.reason].append(entry.name)
        print_rows((f"{reason}:", _some(names, 2)) for reason, names in by_reason.items())
    for heading, infos in (("Feed", summary.inputs), ("Get back", summary.outputs)):
        print_heading(heading)
        infos = sorted(infos, key=lambda info: info.role in _ONE_FOR_EACH_WEIGHT)
        rows = ((info.name, type_and_shape(info), _MEANINGS.get(info.role, "")) for info in infos)
        others = sum(info.role not in _ONE_FOR_EACH_WEIGHT for info in infos)
        print_rows(rows, min(others, 3 * _SHOWN) + _SHOWN, " (--json lists all)")


def _tally(infos: list[ValueInfo]) -> str:
    weights = [info for info in infos if info.role == "weight"]
    others = [info.name for info in infos if info.role != "weight"]
    size = counted(sum(info.elements or 0 for info in weights), "parameter")
    parts = [f"{counted(len(weights), 'weight')} ({size})"] if weights else []
    return " and ".join([*parts, _some(others)] if others else parts)


def _some(names: list[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
