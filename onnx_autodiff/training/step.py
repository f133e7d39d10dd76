"""From the gradients to the next state: loss scaling, accumulation, clipping, and skipping what is not finite."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping

import onnx_ir as ir

from onnx_autodiff.emit.arrays import flat
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.options.optimizers import hyperparameters
from onnx_autodiff.options.transforms import Options
from onnx_autodiff.primitives.wait import wait_for
from onnx_autodiff.shapes.facts import Facts
from onnx_autodiff.training.optimizers import FORMULAS, Update
from onnx_autodiff.training.variables import Variable, Variables

_FLOAT_SCALAR = Facts(ir.DataType.FLOAT, ())
_FIRST_SCALE, _SMALLEST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2.0**-16, 2000
_NORM_EPSILON = 1e-6


class LossScale:
    """A factor on the loss that keeps float16 gradients from vanishing. It halves on overflow, and doubles in time."""

    def __init__(self, variables: Variables) -> None:
        self._scale = variables.shared("loss_scale", _FLOAT_SCALAR, _FIRST_SCALE)
        self._streak = variables.shared("growth_tracker")
        self.factor = self._scale.start

    def remove_from(self, g: Tensor) -> Tensor:
        return g / self.factor.cast(g.dtype)

    def adjust(self, is_finite: Tensor) -> None:
        streak = op.Where(is_finite, self._streak.now + 1, 0)
        grown = op.Where(streak >= _GROWTH_INTERVAL, self.factor * 2, self.factor)
        self._scale.now = op.Where(is_finite, grown, op.Max(self.factor / 2, _SMALLEST_SCALE))
        self._streak.now = streak % _GROWTH_INTERVAL


def add_update(
    interface: Interface,
    variables: Variables,
    gradients: Mapping[Variable, Tensor],
    statistics: Mapping[Variable, Tensor],
    *,
    options: Options,
    undecayed: Container[Variable],
    rate_scales: Mapping[Variable, float],
    scale: LossScale | None,
) -> None:
    """`gradients` come in the order of the forward pass, and `statistics` holds the running statistics' new values."""
    current_builder().work_for("optimizer", "update")
    rate = interface.add_input("learning_rate", _FLOAT_SCALAR, Role.LEARNING_RATE)
    count, settings = variables.shared("step"), hyperparameters(options)

    def descend(totals: Mapping[Variable, Tensor], norm: Tensor | None) -> None:
        count.now += 1
        if options["clip_norm"] is not None:
            factor = op.Min(
                options["clip_norm"] / ((_norm(totals.values()) if norm is None else norm) + _NORM_EPSILON), 1
            )
            totals = {weight: g * factor.cast(g.dtype) for weight, g in totals.items()}
        for weight, g in totals.items():
            current_builder().work_for(weight.name, "update")
            own = settings | {"weight_decay": 0} if weight in undecayed else settings
            update = Update(weight, variables, own, rate * rate_scales.get(weight, 1), count.now)
            update.apply(FORMULAS[str(options["optimizer"])], g)

    def accumulate() -> None:
        seen, sums = variables.shared("accumulated"), {weight: variables.slot(weight, "grad") for weight in gradients}
        seen.now = (seen.now + 1) % options["accumulate"]
        for weight, total in sums.items():
            total.now += views[weight] / (options["accumulate"] if options["reduction"] == "mean" else 1)

        def descend_and_clear() -> None:
            descend({weight: total.now for weight, total in sums.items()}, None)
            for total in sums.values():
                total.now = total.now - total.now

        variables.when(op.Equal(seen.now, 0), descend_and_clear)

    def step() -> None:
        for statistic, following in statistics.items():
            statistic.now = following
        if options["accumulate"] > 1:
            accumulate()
        else:
            descend(views, norm)

    # The update must not read a gradient before the test below does, which takes them in the best order.
    views = {weight: wait_for(g, rate) for weight, g in gradients.items()}
    # One pass over the gradients serves both the test and the clipping.
    norm = _norm(gradients.values())
    witnesses = [_norm(statistics.values())] if statistics else []
    is_finite = op.Sum(*(witness.cast(norm.dtype) for witness in witnesses), norm) < math.inf
    variables.when(is_finite, step)
    if scale is not None:
        scale.adjust(is_finite)
    interface.add_output("step_applied", is_finite, Role.STEP_APPLIED)
    variables.add_outputs()


def _norm(tensors: Iterable[Tensor]) -> Tensor:
    squares = [op.ReduceSumSquare(flat(x), keepdims=0) for x in tensors]
    widest = max((square.dtype for square in squares), key=lambda dtype: dtype.itemsize)
    return op.Sqrt(op.Sum(*(square.cast(widest) for square in squares)))
