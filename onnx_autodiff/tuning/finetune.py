"""`finetune`: it reads the data, chooses a recipe, and chains `grad`, `fit` and `export`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from onnx_autodiff.graph.outputs import made
from onnx_autodiff.options.declare import PathLike, check_callback, documented, filled
from onnx_autodiff.options.tuning import FinetuneOptions
from onnx_autodiff.runtime.fit import train
from onnx_autodiff.runtime.metrics import Metrics
from onnx_autodiff.runtime.progress import Epoch, Progress
from onnx_autodiff.runtime.ranks import launched
from onnx_autodiff.tuning.job import Job


@dataclass(frozen=True)
class Tuned:
    """What `finetune` returns. With `prepare_only` there are no epochs and no metrics.

    Attributes:
        files: Those that were written, the model first. Only rank 0 writes.
        notes: What was found, assumed and chosen.
        truncated: The number of texts that were too long.
        before: The metrics on the validation data before training.
        after: Those of the epoch that was `kept`, which is the written model.
        compiled: The kinds of work that ran as kernels for this machine.
    """

    task: str
    files: list[Path]
    notes: list[str]
    truncated: int
    before: Metrics = field(default_factory=dict)
    after: Metrics = field(default_factory=dict)
    kept: int | None = None
    epochs: list[Epoch] = field(default_factory=list)
    compiled: list[str] = field(default_factory=list)


@documented(FinetuneOptions)
def finetune(
    model: PathLike,
    data: PathLike,
    *,
    progress: Callable[[Progress], None] | None = None,
    **options: Unpack[FinetuneOptions],
) -> Tuned:
    """Tune `model` on `data`, and write a folder. Under `mpiexec`, every rank calls this with the same arguments.

    Args:
        model: An ONNX file, a folder laid out as on Hugging Face, or a name on its hub.
        data: A folder of `<class>/<image>`, or a CSV, TSV, JSON Lines or Parquet file.
        progress: Called on rank 0 after each step and each epoch.

    Raises:
        AutodiffError: A file, a row or an option is bad, or the data does not fit the model.
        KeyboardInterrupt: After SIGINT or SIGTERM, once the state is in the folder.
    """
    check_callback("progress", progress)
    return tune(model, data, options, progress, lambda job: None)


def tune(
    model: PathLike,
    data: PathLike,
    keywords: Mapping[str, object],
    progress: Callable[[Progress], None] | None,
    before_training: Callable[[Job], None],
) -> Tuned:
    ranks = launched()
    with ranks.job():
        with ranks.failing_together():
            job = Job(model, data, filled(FinetuneOptions, keywords), ranks)
            if ranks.rank == 0:
                before_training(job)
        with made(job.folder) if ranks.rank == 0 else contextlib.nullcontext():
            if job.options["prepare_only"]:
                return Tuned(job.task.name, ranks.from_first(job.write_step), job.notes, job.truncated)
            fitted = train(job.step, job.training, job.validation, job.fit_options(), progress, ranks)
            files = ranks.from_first(functools.partial(job.write_model, fitted))
    return Tuned(
        job.task.name,
        files,
        job.notes,
        job.truncated,
        fitted.before,
        fitted.kept.metrics,
        fitted.kept.number,
        fitted.epochs,
        fitted.compiled,
    )
