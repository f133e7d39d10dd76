"""What the commands that train print while they run, and how they end on several ranks."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import click

from onnx_autodiff.errors import AutodiffError, AutodiffWarning

from .render import plain, print_line, print_warnings

if TYPE_CHECKING:
    from onnx_autodiff.runtime.progress import Epoch, Progress

_INTERRUPTED = 130
_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def reported_once(context: click.Context) -> Iterator[int]:
    """Gives the rank. Of all ranks, the first prints the warnings, and the failures that they share."""
    from onnx_autodiff.runtime.ranks import is_shared, launched

    rank = launched().rank
    try:
        with warnings_printed(is_quiet=rank > 0):
            yield rank
    except KeyboardInterrupt as interrupt:
        if rank > 0:
            context.exit(_INTERRUPTED)
        if is_shared(interrupt):
            print_line(str(interrupt), to_stderr=True)
        raise
    except AutodiffError as error:
        if rank == 0:
            raise
        if is_shared(error):  # Rank 0 reports it.
            context.exit(error.exit_code)
        raise type(error)(f"rank {rank}: {error}") from error


def measured(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {number:.4g}" for name, number in metrics.items())


def losses(epoch: Epoch) -> str:
    parts = ["no loss" if epoch.loss is None else f"loss {epoch.loss:.4g}"]
    parts += [f"validation {measured(epoch.metrics)}"] if epoch.metrics else []
    return ", ".join([*parts, f"{epoch.skipped:,} skipped"] if epoch.skipped else parts)


@contextlib.contextmanager
def warnings_printed(*, is_quiet: bool = False) -> Iterator[None]:
    """At once, since a run may take days."""
    with warnings.catch_warnings(action="ignore" if is_quiet else "default", category=AutodiffWarning):
        warnings.showwarning = lambda message, *_, **__: print_warnings([str(message)])
        yield


@contextlib.contextmanager
def progress_shown() -> Iterator[Callable[[Progress], None]]:
    """A line for each epoch. Within one, a terminal gets a bar, and a log gets a line now and then."""
    from rich import progress as bars
    from rich.console import Console

    console, last_line, has_begun = Console(stderr=True), time.monotonic(), False
    columns = (bars.BarColumn(20), bars.TimeRemainingColumn(), bars.TextColumn("{task.description}", markup=False))
    bar = bars.Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task = bar.add_task("", total=None)

    def say(text: str) -> None:
        nonlocal last_line
        last_line = time.monotonic()
        console.print(plain(text), soft_wrap=True, highlight=False, markup=False)

    def show(now: Progress) -> None:
        nonlocal has_begun
        if not has_begun and now.before:
            say(f"before training: validation {measured(now.before)}")
        if not has_begun and console.is_terminal:
            bar.start()
        has_begun, epoch, length = True, now.epoch, now.steps_in_epoch
        steps = f"{epoch.steps:,}" + (f"/{length:,}" if length else "")
        speed = f"{now.examples_per_second:,.{0 if now.examples_per_second >= 100 else 1}f} examples/s"
        if epoch.number:
            text = f"epoch {epoch.number}/{now.epochs}, step {steps}: {losses(epoch)}, {speed}"
            done, total = (epoch.number - 1) * (length or 0) + epoch.steps, length and length * now.epochs
        else:
            text, done, total = f"fitting the head, batch {steps}: {speed}", epoch.steps, length
        bar.update(task, description=plain(text), completed=done, total=total)  # A new total starts the estimate anew.
        if now.is_complete or (not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            say(text)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
