"""`evaluate`: the metrics of a model on raw data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.data.model_folders import locate
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import required_inputs
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import PathLike, declared, documented, filled
from onnx_autodiff.options.tuning import EvaluateOptions, FinetuneOptions
from onnx_autodiff.pipeline.commands import with_loss
from onnx_autodiff.runtime.batches import BATCH_SIZE
from onnx_autodiff.runtime.encoded import Encoded
from onnx_autodiff.runtime.evaluation import Evaluator
from onnx_autodiff.runtime.layout import Batch, Layout
from onnx_autodiff.runtime.lookups import table_rows
from onnx_autodiff.runtime.metrics import Metrics
from onnx_autodiff.runtime.objective import Objective
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.tuning.datasets import dataset, targets_of
from onnx_autodiff.tuning.examples import Examples, Reader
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
    reader = Reader(subject, subject.inputs, data, options, is_taught=False)
    examples = reader.read(reader.table)
    task = task_of(reader.task, examples, subject, is_whole=False)
    if not task.is_known:
        raise _misfit(task, examples, subject)

    scored, record, axes = with_loss(subject.model, {"loss": f"{subject.output}={task.loss}"})
    whole = dataset(
        examples, task, reader.encoder, targets_of(scored, record, task, subject.inputs), record.options["ignore_index"]
    )
    inputs = required_inputs(scored.graph)
    layout, rows = Layout(inputs, axes, ()), table_rows(x for x in inputs if x.name in subject.inputs)
    size = layout.fixed or (reader.encoder.can_pad and (options["batch_size"] or BATCH_SIZE)) or 1
    session = load_consuming(scored, runtime)
    session.require_provider()

    def fetch(names: Sequence[str], batch: Batch) -> list[Array]:
        return session.fetch(names, {}, layout.converted(batch))

    evaluator = Evaluator(
        fetch, [*record.ports(Role.LOSS).values()], [subject.output], Objective(record, axes.scalings), layout
    )
    batches = Encoded(whole, str(data), layout, size, rows, is_held_out=True)
    metrics = evaluator.metrics(batches.whole(Ranks()), Ranks())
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
