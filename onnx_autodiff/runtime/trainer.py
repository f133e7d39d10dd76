"""`Trainer`: a step model and its state, for a loop of one's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Unpack

import onnx_ir as ir

from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.state import StateFile
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import PathLike, declared, documented, filled
from onnx_autodiff.options.running import Arrays, DataLike, FitOptions, StateLike, TrainerOptions
from onnx_autodiff.runtime.checkpoints import check_output, protected_files, starting_state, write_checkpoint
from onnx_autodiff.runtime.cutting import examples_for
from onnx_autodiff.runtime.data import batches_of
from onnx_autodiff.runtime.evaluation import evaluator_for
from onnx_autodiff.runtime.metrics import LOSS
from onnx_autodiff.runtime.parallel import SplitStepper
from onnx_autodiff.runtime.prefix import Prefix
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.step_model import Signature, StepLike, drop_unread_outputs, read_step
from onnx_autodiff.runtime.stepper import Parts, Stepper, WholeStepper
from onnx_autodiff.training.split import split_step


class Trainer:
    """Trains a step model in this process, and keeps its state where the provider computes."""

    @documented(TrainerOptions)
    def __init__(self, model: StepLike, state: StateLike | None = None, **options: Unpack[TrainerOptions]) -> None:
        """Load a step model.

        Args:
            model: A step model, or the pair of halves that `grad(split=True)` returns.
            state: A state file, or arrays by input name. By default, the model's starting state.

        Raises:
            AutodiffError: A file or an option is bad, or the state belongs to another model.
        """
        options, state = filled(TrainerOptions, options), declared(FitOptions)["state"].checked(state)
        provider = Provider.chosen(options["provider"], options["provider_option"])
        runtime, models = Runtime(provider, threads=options["threads"]), read_step(model)
        self._protected = protected_files(model, models)
        self._stepper = stepper_for(
            models,
            starting_state(model, models, state, options["seed"]).arrays,
            runtime,
            Ranks(),
            options["batch_axis"],
        )
        self._evaluator = evaluator_for(model, self._stepper)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state, by input name."""
        return {name: array.copy() for name, array in self._stepper.state.arrays().items()}

    def step(self, batch: Arrays, learning_rate: float | None = None) -> float:
        """Train on one batch, and return its loss before the update. The rate defaults to the optimizer's."""
        stepper = self._stepper
        learning_rate = declared(FitOptions)["learning_rate"].checked(learning_rate)
        rate = stepper.signature.step.hyperparameters["learning_rate"] if learning_rate is None else learning_rate
        arrays = stepper.checked(batch, "the batch")
        count = stepper.layout.count(arrays)
        if stepper.layout.fixed not in (None, count):
            raise UsageError(f"the batch holds {count} examples, and the model takes {stepper.layout.fixed} at a time.")
        return stepper.step(arrays, count, rate).loss

    def evaluate(self, data: DataLike, batch_size: int | None = None) -> float:
        """The loss that the exported model would have on `data`, which is as for `fit`. The state does not change."""
        batch_size = declared(FitOptions)["batch_size"].checked(batch_size)
        batches = batches_of(data, "the data", self._stepper, self._evaluator, batch_size, is_held_out=True)
        return self._evaluator().metrics(batches.whole(Ranks()), Ranks())[LOSS]

    def save(self, path: PathLike) -> None:
        """Write the state, for `export` or for another `Trainer`. The file is replaced whole or not at all."""
        check_output(Path(path), self._protected)
        write_checkpoint(StateFile(self._stepper.state.arrays(), self._stepper.signature.step.source), Path(path))


def stepper_for(
    models: list[ir.Model],
    state: Mapping[str, Array],
    runtime: Runtime,
    ranks: Ranks,
    batch_axis: Sequence[str],
    *,
    repeating: Literal["batches", "examples"] | None = None,
) -> Stepper:
    """It consumes `models`. `repeating` says what comes again in each epoch, so that its frozen prefix can be kept."""
    examples, signature = examples_for(models[0], batch_axis), Signature.of(models)
    drop_unread_outputs(models[0])
    prefix = (
        Prefix.of(models[0], signature, runtime, examples if repeating == "examples" else None) if repeating else None
    )
    if len(models) == 1 and ranks.size > 1:
        models[:] = split_step(models.pop())
    parts = Parts(models, state, runtime, examples, prefix)
    return WholeStepper(parts) if len(models) == 1 else SplitStepper(parts, ranks)
