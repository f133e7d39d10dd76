"""`onnx-autodiff verify`"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx_autodiff.options.running import VerifyOptions

from ..options import FILE, flags_of, given, json_option
from ..render import counted, plain, print_heading, print_json, print_line, print_rows, print_warnings

if TYPE_CHECKING:
    from onnx_autodiff.graph.load import ModelLike
    from onnx_autodiff.verification.report import Check, Report

_SHOWN = 8
_STYLES = {"pass": "bold green", "inconclusive": "bold yellow", "fail": "bold red"}


@click.command()
@click.argument("model", type=FILE)
@click.argument("derived", type=FILE, required=False)
@flags_of(VerifyOptions)
@json_option
@click.pass_context
def verify(context: click.Context, /, model: Path, derived: Path | None, as_json: bool, **options: Any) -> None:
    """Check DERIVED against differences of MODEL. Without DERIVED, differentiate MODEL first.

    Exits 0 for a pass, 1 for a fault, and 4 if something could not be decided.
    """
    from onnx_autodiff.errors import InconclusiveError, VerificationError

    report = verify_with_progress(model, derived, **given(options))
    if as_json:
        print_json(report.to_json())
    else:
        print_report(report)
    context.exit({"pass": 0, "fail": VerificationError.exit_code}.get(report.status, InconclusiveError.exit_code))


def verify_with_progress(
    model: ModelLike, derived: ModelLike | tuple[ModelLike, ModelLike] | None, **options: Any
) -> Report:
    """`ad.verify`, with its progress and warnings on standard error."""
    import warnings

    from onnx_autodiff.errors import AutodiffWarning
    from onnx_autodiff.verification.verify import verify

    with warnings.catch_warnings(record=True) as caught, _progress() as progress:
        warnings.simplefilter("always", AutodiffWarning)
        report = verify(model, derived, progress=progress, **options)
    print_warnings(str(warning.message) for warning in caught)
    return report


def print_report(report: Report) -> None:
    tally = Counter(check.status.value for check in report.gradients)
    counts = ", ".join(f"{count:,} {status}" for status, count in tally.items())
    subject = f"{counted(len(report.gradients), 'gradient')} ({counts})" if tally else "the update"
    print_line(f"{report.status.upper()}: {subject}", _STYLES[report.status])
    print_heading("Model")
    print_rows((check.status, str(check) if check.reason else check.name) for check in report.checks)
    if report.gradients:
        print_heading(f"Gradients, worst first (relative error, {report.rtol:g} allowed)")
    rows = ((c.status, c.name, _error(c), c.reason) for c in report.gradients)
    print_rows(rows, _SHOWN, " (--json lists all)")
    inputs = [" ".join(f"{name}{shape}" for name, shape in shapes.items()) for shapes in report.input_shapes]
    evaluators = [name + f" ({', '.join(ops)})" * ("float32" in name) for name, ops in report.evaluators.items()]
    for heading, lines in (
        ("The error first appears at", report.suspects),
        ("Never taken, so not checked", report.branches_not_taken),
        ("Inputs", [line if len(line) <= 200 else f"{line[:200]} ..." for line in dict.fromkeys(inputs) if line]),
        ("Reference", evaluators),
    ):
        if lines:
            print_heading(heading)
            print_rows(((line,) for line in lines), _SHOWN, " (--json lists all)")


def _error(check: Check) -> str:
    """Gradients that pass together are measured together, which only bounds the error of each."""
    return "-" if check.error is None else f"{'<' if check.status == 'pass' else ''}{check.error:.1e}"


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. A log gets one line for each stage, without the counts within it."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda message: status.update(Text(plain(message)))
        return
    stages: set[str] = set()

    def log(message: str) -> None:
        if (stage := message.partition(" (")[0]) not in stages:
            stages.add(stage)
            print_line(stage, to_stderr=True)

    yield log
