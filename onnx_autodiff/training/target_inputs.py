"""What a term compares its output with: new inputs, or what a teacher gives."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, dim, rank_of, shape_of, vector, widened
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.options.losses import LossOptions
from onnx_autodiff.shapes.dims import fresh
from onnx_autodiff.shapes.facts import Facts
from onnx_autodiff.training.kinds import CTC, TAKING_CHANCES
from onnx_autodiff.training.losses import Prediction
from onnx_autodiff.training.terms import Term


def add_target(
    interface: Interface, output: ir.Value, lacking: int | str | None, *, is_only: bool
) -> tuple[str, Tensor]:
    """Its name, and the target. Labels lack an axis of the output, and a loss that takes lists gives its kind."""
    y, name, hint = Tensor(output), "target" if is_only else f"{output.name}_target", output.shape
    if isinstance(lacking, str):
        lists = Facts(ir.DataType.INT64, (fresh(), fresh()) if lacking == CTC else (fresh(),))
        target = interface.add_input(name, lists, Role.TARGET, name_of(output))
        return name_of(target.value), target
    facts, sizes = y.facts.without_content(), shape_of(y)
    if lacking is not None:
        position = vector(lacking % y.rank) if y.rank else vector(lacking) % rank_of(y)
        sizes = vector(sizes[:position], sizes[position + 1 :])
        kept = y.shape and [size for axis, size in enumerate(y.shape) if axis != lacking % len(y.shape)]
        facts, hint = facts.shaped(kept, ir.DataType.INT64), ir.Shape([None] * (hint.rank() - 1)) if hint else None
    target = interface.add_sized_input(name, facts, sizes, Role.TARGET, name_of(output), hint)
    return interface.inputs[-1].name, target


def add_lengths(interface: Interface, term: Term) -> tuple[str, Tensor]:
    """The name of the input that counts each example's frames, and which frames those are."""
    y, examples = Tensor(term.output), term.found.examples_axis
    time, facts = (
        3 - examples - term.found.class_axis % 3,
        Facts(ir.DataType.INT64, (y.shape[examples] if y.shape else fresh(),)),
    )
    lengths = interface.add_sized_input("input_lengths", facts, dim(y, examples), Role.TARGET, term.name, None)

    def laid(x: Tensor, axis: int) -> Tensor:
        return op.Unsqueeze(x, [other for other in range(3) if other != axis])

    return interface.inputs[-1].name, laid(arange(dim(y, time)), time) < laid(lengths, examples)


def target_from(lesson: Tensor, term: Term, options: LossOptions) -> Tensor:
    assert term.found.lesson is not None
    taught = Prediction(lesson, term.found.lesson.scores, term.found.class_axis)
    if term.kind == "kl":
        lesson = op.Exp(taught.log_probabilities(options["temperature"] or 1))
    elif term.kind in TAKING_CHANCES:
        lesson = op.Exp(taught.log_chances()[0])
    y = widened(Tensor(term.output))
    return op.Reshape.outputs([y.facts.without_content()], lesson.cast(y.dtype), shape_of(y), allowzero=1)[0]
