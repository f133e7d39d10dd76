"""Measuring a model as it is, with no step model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.data.encoder import Encoder
from onnx_autodiff.data.text import TextEncoder, Tokens
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.load import working_copy
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import required_inputs
from onnx_autodiff.graph.tensors import Array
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
from onnx_autodiff.tuning.examples import Examples
from onnx_autodiff.tuning.subject import Subject
from onnx_autodiff.tuning.tasks import Task

_MOST_LEAKED = 0.1  # Dynamic quantization lets a later token change the rounding of an earlier one.


def measure(
    subject: Subject,
    task: Task,
    examples: Examples,
    encoder: Encoder[Any],
    runtime: Runtime,
    *,
    size: int | None,
    most: int | None = None,
) -> Metrics:
    """In batches of that `size`, and on at `most` that many of the examples."""
    scored, record, axes = with_loss(subject.model, {"loss": f"{subject.output}={task.loss}"})
    whole = dataset(
        examples, task, encoder, targets_of(scored, record, task, subject.inputs), record.options["ignore_index"]
    )
    inputs = required_inputs(scored.graph)
    layout, rows = Layout(inputs, axes, ()), table_rows(x for x in inputs if x.name in subject.inputs)
    size = layout.fixed or (encoder.can_pad and (size or BATCH_SIZE)) or 1
    session = load_consuming(scored, runtime)
    session.require_provider()

    def fetch(names: Sequence[str], batch: Batch) -> list[Array]:
        return session.fetch(names, {}, layout.converted(batch))

    evaluator = Evaluator(
        fetch, [*record.ports(Role.LOSS).values()], [subject.output], Objective(record, axes.scalings), layout
    )
    chosen = whole.part(np.arange(0, len(whole), math.ceil(len(whole) / (most or len(whole)))))
    batches = Encoded(chosen, str(examples.table.path), layout, size, rows, is_held_out=True)
    return evaluator.metrics(batches.whole(Ranks()), Ranks())


def check_is_causal(subject: Subject, encoder: TextEncoder) -> None:
    """A masked language model has the same output as a decoder, and would learn to copy the token that follows."""
    if len(subject.inputs) < len(required_inputs(subject.model.graph)):  # Only a decoder has caches.
        return
    session, vocabulary = load_consuming(working_copy(subject.model), Runtime()), subject.sizes[-1] or 0

    def logits(second: int) -> Array:
        arrays = encoder.arrays([Tokens([vocabulary // 2, second], [0, 0], [])] * (subject.fixed_batch or 1))
        feeds = {name: arrays[name].astype(fed.dtype) for name, fed in subject.inputs.items()}
        return session.fetch([subject.output], {}, feeds)[0][0, :2].astype(float)

    earlier, own = np.linalg.norm(logits(vocabulary // 3) - logits(vocabulary * 2 // 3), axis=-1)
    if earlier > _MOST_LEAKED * own:
        raise UsageError(
            f"{subject.folder.file} sees the tokens that follow each position, so it cannot learn to predict them. "
            "Give a model that generates text, or data with labels."
        )
