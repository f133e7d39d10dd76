"""`onnx-autodiff export`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnx_autodiff.options.transforms import FormatOptions

from ..options import FILE, flags_of, given, json_option
from ..render import counted, print_json, print_line


@click.command()
@click.argument("model", type=FILE)
@click.argument("state", type=FILE)
@flags_of(FormatOptions, required=["output"])
@json_option
def export(model: Path, state: Path, as_json: bool, **options: Any) -> None:
    """Write the source MODEL for inference, with the trained weights of STATE in it. STATE may be PEFT's folder."""
    from onnx_autodiff.api.export import carry_out

    exported, written, replaced = carry_out(model, state, given(options))
    files, verb = list(map(str, written)), "which takes" if options["weights"] == "inputs" else "with"
    if as_json:
        print_json({"files": files, "replaced": replaced})
    else:
        contents = "" if exported is None else f", {verb} {counted(len(replaced), 'trained tensor')}"
        print_line(f"Wrote {', '.join(files)}{contents}.", "bold green")
