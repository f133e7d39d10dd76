"""`onnx-autodiff fit`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from onnx_autodiff.options.running import FitOptions

from ..options import FILE, flags_of, given, json_option
from ..render import counted, print_json, print_line
from ..training import losses, progress_shown, reported_once


@click.command()
@click.argument("step_model", type=FILE)
@click.option("--data", type=FILE, required=True, help="An .npz file or a folder of .npy files, keyed by input name.")
@flags_of(FitOptions, required=["output"])
@json_option
@click.pass_context
def fit(context: click.Context, /, step_model: Path, output: str, as_json: bool, **options: Any) -> None:
    """Train STEP_MODEL on data, and write its state. Under mpiexec, the processes share each batch."""
    from onnx_autodiff.data.documents import for_json
    from onnx_autodiff.runtime.fit import fit

    with reported_once(context) as rank, progress_shown() as progress:
        fitted = fit(step_model, output=output, progress=progress, **given(options))
    steps, kept = sum(epoch.steps for epoch in fitted.epochs), fitted.kept
    if rank == 0 and as_json:
        measured = {"epochs": list(map(asdict, fitted.epochs)), "before": fitted.before, "after": kept.metrics}
        counts = {"files": [str(output)], "steps": steps, "kept": kept.number}
        print_json({**counts, "compiled": fitted.compiled, **for_json(measured)})
    elif rank == 0:
        best = "" if kept is fitted.epochs[-1] else f", with the weights of epoch {kept.number}"
        print_line(f"Wrote {output}, after {counted(steps, 'step')}{best}: {losses(kept)}.", "bold green")
