"""Where a run has got to, as a checkpoint records it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.runtime.metrics import LOSS, Metrics, merit
from onnx_autodiff.runtime.stepper import Outcome

STEP_MODEL = "step model"  # Among the settings, which the first checkpoints did not have


@dataclass(frozen=True)
class Epoch:
    """An epoch, or as much of it as is done.

    Attributes:
        number: From 1. 0 stands for the probe.
        steps: The batches that were run.
        skipped: Those of them whose gradients were not finite, and which changed nothing.
        loss: The mean over the others, if there are any.
        validation_loss: After the last step, if there is validation data.
        metrics: All that was measured on it, by name. That loss is among them.
    """

    number: int
    steps: int = 0
    skipped: int = 0
    loss: float | None = None
    validation_loss: float | None = None
    metrics: Metrics = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Progress:
    """What `fit` tells its `progress` function after each step, and once more when an epoch `is_complete`.

    `before` has the metrics from before training. While `probe` reads the data, the epoch's number is 0.
    """

    epoch: Epoch
    is_complete: bool
    steps_in_epoch: int | None
    learning_rate: float
    examples_per_second: float
    epochs: int
    before: Metrics = field(default_factory=dict, hash=False)


@dataclass
class Position:
    """`settings` holds all that decides the batches and their rates. `weight` is that of the present epoch's loss."""

    settings: dict[str, object]
    done: list[Epoch] = field(default_factory=list)
    epoch: Epoch = Epoch(1)
    weight: float = 0
    before: Metrics = field(default_factory=dict)
    probed: Metrics = field(default_factory=dict)

    def __post_init__(self) -> None:
        """`steps` counts the whole run's, and `applied` those of them that had something to learn from."""
        epochs = [*self.done, self.epoch]
        self.steps = sum(epoch.steps for epoch in epochs)
        self.applied = sum(epoch.steps - epoch.skipped for epoch in epochs if epoch.loss is not None)

    def add_step(self, outcome: Outcome) -> None:
        epoch = self.epoch
        self.steps += 1
        if outcome.is_applied and outcome.weight:
            self.applied += 1
            self.weight += outcome.weight
            share = outcome.weight / self.weight
            epoch = replace(epoch, loss=(epoch.loss or 0) * (1 - share) + outcome.loss * share)
        self.epoch = replace(epoch, steps=epoch.steps + 1, skipped=epoch.skipped + (not outcome.is_applied))

    def end_epoch(self, metrics: Metrics) -> None:
        self.done.append(replace(self.epoch, validation_loss=metrics.get(LOSS), metrics=metrics))
        self.epoch, self.weight = Epoch(self.epoch.number + 1), 0

    def best(self, metric: str | None) -> Epoch | None:
        """The first of the best epochs. The probe is epoch 0, and stays only while it also has the lower loss.

        On little data the metric alone would often favour it by chance.
        """
        if metric is None:
            return None
        best = Epoch(0, validation_loss=self.probed[LOSS], metrics=self.probed) if self.probed else None
        for epoch in self.done:
            names = (metric,) if best and best.number else (metric, LOSS)
            if best is None or any(merit(epoch.metrics, name) > merit(best.metrics, name) for name in names):
                best = epoch
        return best

    def record(self) -> dict[str, Any]:
        """Plain numbers only, though the caller's options may be NumPy's."""
        return asdict(self) | {"settings": {name: np.asarray(value).item() for name, value in self.settings.items()}}

    @classmethod
    def resumed(cls, record: Mapping[str, Any] | None, settings: dict[str, object], path: Path) -> Position:
        if record is None:
            raise UsageError(f"{path} is no checkpoint of `fit`. To start from its weights, give it as --state.")
        try:
            done, before = [Epoch(**epoch) for epoch in record["done"]], dict(record["settings"])
            position = cls(
                settings,
                done,
                Epoch(**record["epoch"]),
                record["weight"],
                *(dict(record.get(key, {})) for key in ("before", "probed")),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise FileError(f"the progress in {path} is damaged. To keep its weights, give it as --state.") from error
        remedy = "Resume with the same, or start another run from it with --state"
        for name, now in settings.items():
            if name == STEP_MODEL and before.get(name, now) != now:
                raise UsageError(f"{path} was trained by a step model with another graph, loss or optimizer. {remedy}.")
            if name != STEP_MODEL and before.get(name) != now:
                raise UsageError(f"the {name} was {before.get(name)} for {path}, and is now {now}. {remedy}.")
        return position
