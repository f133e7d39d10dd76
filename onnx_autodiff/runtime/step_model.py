"""Reading a step model, whole or in halves, and what each of its inputs and outputs is for."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of, required_inputs, values_by_name
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.training.kinds import TAKING_LABELS
from onnx_autodiff.training.split import update_file_beside

StepLike = ModelLike | tuple[ModelLike, ModelLike]
_DECIDING = (
    *("loss", "reduction", "ignore_index", "label_smoothing", "optimizer", "clip_norm", "no_decay", "accumulate"),
    *("batchnorm", "dropout", "lora_alpha", "stop_gradient", "straight_through", "rules"),
    *("rate_scale", "class_weights", "focal_gamma", "temperature", "blank", "add_dropout", "lora_dropout"),
)


def path_of(step: StepLike) -> Path | None:
    first = step[0] if isinstance(step, tuple) else step
    return Path(first) if isinstance(first, str | os.PathLike) else None


def read_step(step: StepLike) -> list[ir.Model]:
    """The whole step alone, or its gradient half and its update half."""
    models, path = list(map(working_copy, step if isinstance(step, tuple) else [step])), path_of(step)
    subject = path or "the model"
    halves = [_record_of(model, subject).options.get("split") for model in models]
    if halves == ["gradient"] and path is not None:
        return read_step((models[0], update_file_beside(path)))
    if halves not in ([None], ["gradient", "update"]):
        remedy = "Give the gradient half's file, with the update half beside it, or the pair (gradient, update)"
        raise UsageError(f"{subject} is only half of a step. {remedy}.")
    first, last = (_record_of(model, subject) for model in (models[0], models[-1]))
    if first.step != last.step or first.options | {"split": None} != last.options | {"split": None}:
        raise UsageError("the two halves belong to different steps. Write both again with grad --split.")
    _compute_for_the_loss_only(models[0], first)
    return models


def drop_unread_outputs(step: ir.Model) -> None:
    """onnxruntime computes every output, whichever are fetched. The scores stay if a run must count their classes."""
    record, values = _record_of(step, "the model"), values_by_name(step.graph)
    terms = zip(map(manifest.split_term, record.options["loss"]), record.terms)
    names = [port.name for port in record.outputs if port.role not in (Role.EXPOSED, Role.RENAMED)]
    names += [name for (name, kind, _), term in terms if kind in TAKING_LABELS and not term.classes]
    step.graph.outputs[:] = [values[name] for name in dict.fromkeys(names) if name in values]
    erase_dead_code(step)


def _compute_for_the_loss_only(step: ir.Model, record: manifest.Transform) -> None:
    for switch in [value for value in step.graph.inputs if value.name in record.ports(Role.LOSS_ONLY).values()]:
        step.graph.inputs.remove(switch)
        switch.const_value = ir.tensor(True, ir.DataType.BOOL, name=switch.name)


@dataclass(frozen=True)
class Signature:
    """The names that the training loop uses. `following` has the output that replaces each input of the state."""

    record: manifest.Transform
    step: manifest.Step
    following: dict[str, str]
    trained: frozenset[str]
    data: list[str]
    loss: str
    applied: str
    rate: str
    seed: str | None

    @property
    def identity(self) -> str:
        """Equal for step models that train alike, however they are split, stitched or lowered."""
        options = {name: self.record.options.get(name) for name in _DECIDING}
        facts = options, self.record.terms, self.step.hyperparameters, self.step.structure
        return hashlib.sha256(json.dumps(facts, default=vars, sort_keys=True).encode()).hexdigest()[:16]

    @classmethod
    def of(cls, models: list[ir.Model]) -> Signature:
        first, last = (manifest.read(model)[-1] for model in (models[0], models[-1]))
        assert first.step is not None
        following, (rate,) = last.ports(Role.NEXT), last.ports(Role.LEARNING_RATE).values()
        (loss,), (applied,) = first.ports(Role.LOSS).values(), last.ports(Role.STEP_APPLIED).values()
        optimizer = last.ports(Role.OPTIMIZER)
        required = map(name_of, required_inputs(models[0].graph))
        data = [name for name in required if name not in following and name != rate]
        trained = frozenset(following) - set(optimizer.values())
        return cls(first, first.step, following, trained, data, loss, applied, rate, optimizer.get("optimizer.seed"))


def _record_of(model: ir.Model, subject: object) -> manifest.Transform:
    record = manifest.last(model)
    if record is None or record.step is None:
        raise UsageError(f"{subject} is not a step model. Write one with grad --loss KIND --optimizer NAME.")
    return record
