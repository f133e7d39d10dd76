"""`evaluate`: the metrics of a model on raw data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.data.generation import GenerationEncoder
from onnx_autodiff.data.model_folders import locate
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.options.declare import PathLike, declared, documented, filled
from onnx_autodiff.options.tuning import EvaluateOptions, FinetuneOptions
from onnx_autodiff.runtime.metrics import Metrics
from onnx_autodiff.tuning.examples import Examples, Reader
from onnx_autodiff.tuning.measuring import check_is_causal, measure
from onnx_autodiff.tuning.subject import Subject
from onnx_autodiff.tuning.tasks import Task, task_of


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. `notes` say what was assumed or cut, and `truncated` counts the texts that were."""

    task: str
    examples: int
    metrics: Metrics
    notes: list[str]
    truncated: int


@documented(EvaluateOptions)
def evaluate(model: PathLike, data: PathLike, **options: Unpack[EvaluateOptions]) -> Evaluation:
    """Measure `model` on `data`, which are as for `finetune`.

    Args:
        model: An ONNX file, a folder laid out as on Hugging Face, or a name on its hub.
        data: A folder of `<class>/<image>`, or a CSV, TSV, JSON Lines or Parquet file.

    Raises:
        AutodiffError: A file, a row or an option is bad, or the labels are not the model's.
    """
    options, data = filled(EvaluateOptions, options), declared(FinetuneOptions)["validation"].checked(data)
    runtime = Runtime(Provider.chosen(options["provider"], options["provider_option"]), threads=options["threads"])
    subject = Subject(locate(model, options["file"]))
    reader = Reader(subject, subject.inputs, data, options, columns=subject.stored.get("columns", {}))
    if isinstance(reader.encoder, GenerationEncoder):
        check_is_causal(subject, reader.encoder)
    examples = reader.read(reader.table)
    task = task_of(reader.task, examples, subject, is_whole=False)
    if not task.is_known:
        raise _misfit(task, examples, subject)

    metrics = measure(subject, task, examples, reader.encoder, runtime, size=options["batch_size"])
    return Evaluation(task.name, len(examples), metrics, reader.encoder.notes(), reader.encoder.truncated)


def _misfit(task: Task, examples: Examples, subject: Subject) -> UsageError:
    known = {name.casefold() for name in subject.classes or ()}
    if known and (odd := next((label for label in examples.places if label.casefold() not in known), None)):
        return UsageError(
            f"{examples.places[odd]}: the label '{odd}' is none of the model's, {list_names(subject.classes or ())}. "
            "Correct it, or train the model for these labels with `finetune`."
        )
    return UsageError(
        f"the output '{subject.output}' of {subject.folder.file} does not fit the labels in {examples.table.path}. "
        "Train the model for them with `finetune`, or name its classes in id2label of a config.json beside it."
    )
