"""Deciding whether data may be cut into batches, where the analysis of the model left a doubt."""

from __future__ import annotations

import contextlib
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.manifest import Examples, Scaling
from onnx_autodiff.graph.scopes import name_of, required_inputs
from onnx_autodiff.runtime.evaluation import Evaluator
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.metrics import LOSS
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.stepper import Stepper
from onnx_autodiff.training.examples import examples_in_step

WHOLE = "none"
_PROBED = 4


def examples_for(step: ir.Model, chosen: Sequence[str]) -> Examples:
    """`chosen` is `--batch-axis`, which settles every doubt."""
    record = manifest.read(step)[-1]
    assert record.step is not None
    examples = record.step.examples or examples_in_step(step, record)
    if not chosen:
        return examples
    apart = manifest.state_inputs(step).values()
    inputs = (value for value in required_inputs(step.graph) if value.name not in apart)
    ranks = {name_of(value): math.inf if value.shape is None else value.shape.rank() for value in inputs}
    axes = {}
    for text in () if list(chosen) == [WHOLE] else chosen:
        name, _, axis = text.rpartition("=")
        if not axis.isdecimal() or int(axis) >= ranks.get(name, 0):
            raise UsageError(
                f"--batch-axis takes INPUT=AXIS, such as x=0, or {WHOLE}. '{text}' names no axis of an input."
            )
        axes[name] = int(axis)
    return replace(examples, axes=axes, merged=[name for name in examples.merged if name in axes], doubt=None)


def settle_doubt(arrays: Batch, subject: str, stepper: Stepper, evaluator: Callable[[], Evaluator]) -> None:
    """Where the analysis only lost track of the examples, a few of them are tried. Otherwise cutting is refused."""
    layout = stepper.layout
    if (examples := layout.examples).doubt is None:
        return
    if not examples.is_refuted:
        layout.examples = replace(examples, doubt=None)
        with contextlib.suppress(UsageError):
            if _loss_survives_cutting(layout.checked(arrays, subject), stepper, evaluator()):
                return
        layout.examples = examples
    flags = " ".join(f"--batch-axis {shlex.quote(f'{name}={axis}')}" for name, axis in examples.axes.items())
    raise UsageError(
        f"{subject} cannot be cut into batches and shuffled, since its rows are not shown to be independent examples: "
        f"{examples.doubt}. Give --batch-axis {WHOLE} to take it whole in each step, or {flags} to cut it all the same."
    )


def _loss_survives_cutting(arrays: Batch, stepper: Stepper, evaluator: Evaluator) -> bool:
    layout = stepper.layout
    rows = np.arange(layout.fixed or _PROBED) % layout.count(arrays)
    shuffled, is_mean = np.roll(rows[::-1], 1), all(term.scaling is Scaling.MEAN for term in stepper.objective.terms)
    parts = [shuffled] if layout.fixed else np.split(shuffled, 2)
    whole, cut = (
        evaluator.metrics([layout.take(arrays, part) for part in batches], Ranks())[LOSS] for batches in ([rows], parts)
    )
    is_half = any(field.dtype == np.float16 for field in layout.fields.values())
    return math.isclose(whole, cut * (1 if is_mean else len(parts)), rel_tol=2e-3 if is_half else 2e-5)
