"""Another model, whose outputs for the same inputs are the targets."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import onnx_ir as ir

from onnx_autodiff.edits.caches import EmptyCaches
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.graph.scopes import is_used, name_of, required_inputs
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.prepare.scores import scores_of
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.shapes.facts import contradict, facts_of
from onnx_autodiff.training import guests


@dataclass(frozen=True)
class Teacher:
    name: str
    model: ir.Model

    def outputs(self, of: str, student: ir.Model, interface: Interface) -> dict[str, Tensor]:
        results = guests.run(self.model, _inputs(student), of, student, interface)
        return dict(zip(map(name_of, self.model.graph.outputs), results))


def read_teacher(given: object, ys: Sequence[ir.Value], student: ir.Model) -> tuple[Teacher, list[manifest.Lesson]]:
    """With the lesson for each of the student's values `ys`."""
    name = Path(given).name if isinstance(given, str | os.PathLike) else "teacher"
    source = working_copy(cast(ModelLike, given))
    EmptyCaches().apply(source)
    teacher, own = guests.prepared_guest(source), _inputs(student)
    inputs = teacher.graph.inputs
    if len(inputs) == len(own) == 1:
        inputs[0].name = next(iter(own))
    if own.keys().isdisjoint(map(name_of, inputs)):
        raise UsageError(f"--teacher: {name} takes none of {list_names(own)}. Give a model with the same inputs.")
    guests.adopt(teacher, "teacher", student)
    guests.check_fit(teacher, own, name)
    floats = Catalogue(teacher).outputs
    outputs = [_counterpart(y, floats, name) for y in ys]
    teacher.graph.outputs[:] = list(dict.fromkeys(outputs))
    erase_dead_code(teacher)
    inputs[:] = list(filter(is_used, inputs))
    graph = guests.encoded(teacher)
    return Teacher(name, teacher), [manifest.Lesson(graph, name_of(y), scores_of(y, teacher)) for y in outputs]


def _inputs(student: ir.Model) -> dict[str, ir.Value]:
    return {name_of(value): value for value in required_inputs(student.graph)}


def _counterpart(y: ir.Value, outputs: list[ir.Value], teacher: str) -> ir.Value:
    """The output of the same name, or else the only one whose shape fits."""
    fitting = [output for output in outputs if not contradict(facts_of(output).shape, facts_of(y).shape)]
    if len(chosen := [output for output in fitting if output.name == y.name] or fitting) != 1:
        cause = f"several outputs, {list_names(map(name_of, fitting))}, are" if fitting else "no float output is"
        raise UsageError(
            f"--teacher: of {teacher}, {cause} shaped like '{y.name}'. Name a value that has one counterpart, "
            "as in --loss OUTPUT=mse, or give the model a fitting --head."
        )
    return chosen[0]
