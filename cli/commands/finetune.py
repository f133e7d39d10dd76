"""`onnx-autodiff finetune` and `evaluate`"""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from onnx_autodiff.options.tuning import DataOptions, EvaluateOptions, FinetuneOptions, RecipeOptions

from ..options import FILE, flags_of, given, json_option
from ..render import counted, print_heading, print_json, print_line, print_rows
from ..training import progress_shown, reported_once, warnings_printed
from .derive import verified

if TYPE_CHECKING:
    from onnx_autodiff.tuning.job import Job

_data = click.option(
    "--data", type=FILE, required=True, help="A folder of <class>/<image>, or a CSV, TSV, JSON Lines or Parquet file."
)


@click.command()
@click.argument("model")
@_data
@flags_of(FinetuneOptions, first=(DataOptions, RecipeOptions))
@click.option("--verify", is_flag=True, help="Verify the step model, and go on only if it passes.")
@json_option
@click.pass_context
def finetune(context: click.Context, /, model: str, data: str, verify: bool, as_json: bool, **options: Any) -> None:
    """Tune MODEL on raw data. MODEL is an ONNX file, a folder, or a name on the Hugging Face hub."""
    from onnx_autodiff.data.documents import for_json
    from onnx_autodiff.tuning.finetune import tune

    def announce(job: Job) -> None:
        for note in job.notes:
            print_line(note, to_stderr=as_json)
        if verify:
            verified(job.subject.model, job.step, options["rules"], as_json=as_json)

    with reported_once(context) as rank, progress_shown() as progress:
        tuned = tune(model, data, given(options), progress, announce)
    if rank == 0 and as_json:
        print_json(for_json(asdict(tuned)) | {"files": list(map(str, tuned.files))})
    elif rank == 0:
        if tuned.after:
            print_heading("On the validation data")
            rows = ((name, f"{tuned.before[name]:.4g}", f"{number:.4g}") for name, number in tuned.after.items())
            print_rows([("", "before", f"after epoch {tuned.kept}"), *rows])
        model_file, *others = tuned.files
        print_line(f"Wrote {model_file}, and beside it {', '.join(file.name for file in others)}.", "bold green")


@click.command()
@click.argument("model")
@_data
@flags_of(EvaluateOptions)
@json_option
def evaluate(model: str, data: str, as_json: bool, **options: Any) -> None:
    """Print the metrics of MODEL on raw data. Both are as for finetune."""
    from onnx_autodiff.data.documents import for_json
    from onnx_autodiff.tuning.evaluate import evaluate

    with warnings_printed():
        result = evaluate(model, data, **given(options))
    if as_json:
        print_json(for_json(asdict(result)))
        return
    for note in result.notes:
        print_line(note)
    print_line(f"The task is {result.task}, on {counted(result.examples, 'example')}.", "bold")
    print_rows((name, f"{number:.4g}") for name, number in result.metrics.items())
