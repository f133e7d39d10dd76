"""What the stages hand to each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_autodiff.edits.choose import Edited
from onnx_autodiff.engine.activity import Activity
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.errors import Blocker, UsageError
from onnx_autodiff.options.strategy import Strategy
from onnx_autodiff.options.transforms import Options
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.rules.registry import Rule
from onnx_autodiff.targets.target import Target
from onnx_autodiff.training.mode import Mode
from onnx_autodiff.training.objective import Loss
from onnx_autodiff.training.terms import Term
from onnx_autodiff.training.variables import Variables


@dataclass(frozen=True)
class Objective:
    """What is differentiated, and the values that the options name on the way. With a loss, `of` is its total."""

    catalogue: Catalogue
    of: list[ir.Value]
    terms: list[Term]
    loss: Loss | None
    exposed: list[ir.Value]
    checkpoints: set[ir.Value] | None
    stopped: list[ir.Value]
    straight_through: bool


@dataclass
class Program:
    """A prepared model, which each stage changes in place.

    Attributes:
        rules: The user's own.
        for_inference: For a step, a copy of the model from before it had a loss or a training mode.
        as_stored: The same from before it was recast, as `export` will see it.
    """

    command: str
    model: ir.Model
    options: Options
    target: Target
    edited: Edited
    rules: Mapping[str, Rule]
    interface: Interface
    variables: Variables
    mode: Mode
    for_inference: ir.Model | None
    as_stored: ir.Model | None
    objective: Objective = field(init=False)

    @property
    def is_plain_gradient(self) -> bool:
        return self.command in ("grad", "vjp") and not self.options["per_sample"]

    @property
    def is_one_backward_pass(self) -> bool:
        return self.is_plain_gradient or self.command == "explain"

    @property
    def strategy(self) -> Strategy:
        return Strategy(self.options["stitch"])


@dataclass(frozen=True)
class Analysis:
    """What the objective is differentiated by, the paths between them, and all that stands in the way."""

    wrt: list[ir.Value]
    activity: Activity
    skipped: dict[ir.Value, str]
    undecayed: list[ir.Value]
    rate_scales: dict[ir.Value, float]
    blockers: list[Blocker]
    warnings: list[str]


class NothingToDifferentiate(UsageError):
    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.blocker = Blocker("", "", "", reason, remedy)

    def __str__(self) -> str:
        return str(self.blocker)
