"""The gradient, from its seeds to its outputs."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.emit.arrays import widened
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.engine import cotangents
from onnx_autodiff.engine.activity import Activity
from onnx_autodiff.engine.differentiator import Differentiator
from onnx_autodiff.graph.marks import GRADIENT_OF
from onnx_autodiff.graph.scopes import name_of, reads, standard
from onnx_autodiff.options.strategy import Strategy
from onnx_autodiff.program import Analysis, Program
from onnx_autodiff.shapes.facts import Kind, facts_of

_ROOMY = -10  # As a power of 2. Below it, the smaller elements of a float16 gradient start to lose digits.


def add_gradients(engine: Differentiator, program: Program, analysis: Analysis) -> dict[ir.Value, Tensor]:
    """Returns the gradient of every active value."""
    lift = _lift_for_float16(program, analysis)
    totals = engine.sweep(program.model.graph, seeds_of(program, lift))
    for value in analysis.wrt:
        current_builder().work_for(name_of(value), "grad")
        g = (
            cotangents.or_zeros(totals, value)
            if lift is None or value not in totals
            else _without_lift(totals[value], lift)
        )
        program.interface.add_derivative(g, value).meta[GRADIENT_OF] = value
    return totals


def seeds_of(program: Program, scale: Tensor | None = None) -> list[tuple[ir.Value, Tensor]]:
    """A loss starts from `scale`, or from 1. Any other result takes a new input."""
    of, is_named = program.objective.of, bool(program.options["of"]) or program.command == "vjp"

    def seed(y: ir.Value) -> Tensor:
        current_builder().work_for(name_of(y), "grad")
        facts = facts_of(y)
        is_own_loss = not is_named and len(of) == 1 and facts.rank == 0 and facts.kind is Kind.TENSOR
        if scale is not None:
            return scale.cast(facts.dtype)
        return constant(1, facts.dtype) if program.objective.terms or is_own_loss else program.interface.add_seed(y)

    return [(y, seed(y)) for y in of]


def _lift_for_float16(program: Program, analysis: Analysis) -> Tensor | None:
    """The smallest power of 2, from 1 up, that gives the loss's gradient room where it enters float16.

    A mean over a million outputs gives each a gradient that float16 rounds to 0, though their sum is well in range.
    """
    model, own = program.model, program.objective.loss
    casts = [node for node in standard(own.nodes if own else (), "Cast") if node.inputs[0] in analysis.activity]
    entries = [node.outputs[0] for node in casts if facts_of(reads(node)[0]).dtype == ir.DataType.FLOAT16]
    if own is None or not entries or any(facts_of(x).kind is not Kind.TENSOR for x in analysis.wrt):
        return None
    loss = own.total
    sweep = Differentiator(Activity(model, model.graph, entries, [loss]), Strategy.RECOMPUTE_MINIMAL).sweep
    totals = sweep(model.graph, [(loss, constant(1, facts_of(loss).dtype))])
    peaks = [op.ReduceMax(op.Abs(totals[x]), keepdims=0).cast(ir.DataType.FLOAT) for x in entries if x in totals]
    exponent = op.Ceil(_ROOMY - op.Log(op.Max(*peaks, 2.0**-40)) / math.log(2))
    return op.Pow(2.0, op.Max(exponent, 0))


def _without_lift(g: Tensor, lift: Tensor) -> Tensor:
    return (widened(g) / lift.cast(widened(g).dtype)).cast(g.dtype)
