"""`onnx-autodiff export`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnx_autodiff.options.transforms import ExportOptions

from ..options import FILE, flags_of, given, json_option
from ..render import counted, print_json, print_line


@click.command()
@click.argument("model", type=FILE)
@click.argument("state", type=FILE)
@click.option("-o", "--output", type=FILE, required=True, help="The file to write.")
@flags_of(ExportOptions)
@json_option
def export(model: Path, state: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Write the source MODEL for inference, with the trained weights of STATE in it."""
    from onnx_autodiff.edits.trained import with_trained_state
    from onnx_autodiff.graph.outputs import check_destination
    from onnx_autodiff.graph.save import save

    check_destination(output, [model, state])
    exported, replaced = with_trained_state(model, state, given(options))
    files = list(map(str, save(exported, output)))
    if as_json:
        print_json({"files": files, "replaced": replaced})
    else:
        verb = "which takes" if options["weights"] == "inputs" else "with"
        print_line(f"Wrote {', '.join(files)}, {verb} {counted(len(replaced), 'trained tensor')}.", "bold green")
