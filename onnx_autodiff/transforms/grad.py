"""`grad`: a model, with the gradients of some of its values appended."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import overload

import onnx
import onnx_ir as ir

from onnx_autodiff import targets
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.tensor import Tensor, constant
from onnx_autodiff.engine import cotangents
from onnx_autodiff.engine.call import complete_calls
from onnx_autodiff.engine.differentiator import Differentiator
from onnx_autodiff.errors import AutodiffWarning, NotDifferentiableError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.load import ModelLike, PathLike
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.proto import to_proto
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.strategy import Strategy
from onnx_autodiff.transforms.interface import Interface
from onnx_autodiff.transforms.options import GradOptions
from onnx_autodiff.transforms.plan import Plan, make_plan
from onnx_autodiff.transforms.summary import Summary, summarise


@overload
def grad(model: onnx.ModelProto, **options: object) -> onnx.ModelProto: ...
@overload
def grad(model: PathLike | ir.Model, **options: object) -> ir.Model: ...
def grad(model: ModelLike, **options: object) -> ir.Model | onnx.ModelProto:
    """A copy of `model` that also takes a seed `y_grad` for each `y` in `of`, and gives `x_grad` for each `x` in `wrt`.

    The options are those of the command, with `_` for `-`. One that repeats takes a list.

    Args:
        model: A path, an `onnx_ir.Model`, or an `onnx.ModelProto`, for which a `ModelProto` is returned.
        wrt: Selectors of what to differentiate by. By default the weights, or the float inputs if there are none.
        freeze: Selectors of what to take out of `wrt`.
        of: The outputs or inner values to differentiate. By default, every float output.
        stop_gradient: Selectors of values to treat as constants.
        expose: Selectors of inner values to return as outputs too.
        allow_zero: Give zeros for a named `wrt` value that no gradient reaches, instead of refusing.
        straight_through: Let rounding and quantizing pass the gradient on, within their range.
        weights: "embedded" leaves differentiated weights in the model, and "inputs" makes them required inputs.
        stitch: The strategy for subgraphs, such as "recompute-minimal".
        callees: Backward graphs for functions, by name, to use instead of deriving them. See `ad.subgraphs`.
        rules: Python files that register rules with `ad.gradient_rule`.
        target: "onnxruntime" or "popart".
        dim: Sizes for symbolic dimensions, as "batch=8".
        input_shape: Shapes for inputs, as "x:2,3".

    Raises:
        AutodiffError: The file or an option is bad, or a gradient cannot be built. The message lists every cause.
    """
    derived, summary = build_gradient(model, GradOptions.of_keywords(**options))
    for message in summary.warnings:
        warnings.warn(message, AutodiffWarning, stacklevel=2)
    return to_proto(derived) if isinstance(model, onnx.ModelProto) else derived


def build_gradient(source: ModelLike, options: GradOptions) -> tuple[ir.Model, Summary]:
    return carry_out(make_plan(source, options), options)


def carry_out(plan: Plan, options: GradOptions) -> tuple[ir.Model, Summary]:
    if plan.blockers:
        raise NotDifferentiableError(plan.blockers)
    model, interface = plan.model, Interface(plan.model)
    resolved = {"wrt": plan.wrt, "of": plan.of, "stop_gradient": plan.stopped, "expose": plan.exposed}
    record = vars(options) | {option: [name_of(value) for value in values] for option, values in resolved.items()}
    record |= {"callees": list(options.callees or ()), "rules": [Path(file).name for file in options.rules]}
    summary = summarise(plan)

    if options.weights == "inputs":
        interface.feed_weights(plan.wrt)
    for value in plan.exposed:
        interface.expose(value)
    engine = Differentiator(plan.activity, Strategy(options.stitch))
    with Builder(model, model.graph).active() as builder:
        seeds = list(_seeds(plan, options, interface, builder))
        totals = engine.sweep(model.graph, seeds)
        gradients = {}
        for value in plan.wrt:
            builder.work_for(name_of(value), "grad")
            if value in plan.activity and value not in totals:
                summary.warnings.append(
                    f"the gradient of '{value.name}' is zero: the operators that read it ignore it."
                )
            total = totals[value] if value in totals else cotangents.zeros(Tensor(value))
            gradients[interface.add_output(total, Role.GRADIENT, value, "grad")] = value
    complete_calls(model)
    summary = summary.with_subgraphs(engine)
    targets.finish(model, gradients, options.target)
    manifest.append(model, manifest.Transform("grad", record, tuple(interface.inputs), tuple(interface.outputs)))
    return model, summary.with_interface(model)


def _seeds(
    plan: Plan, options: GradOptions, interface: Interface, builder: Builder
) -> Iterator[tuple[ir.Value, Tensor]]:
    for y in plan.of:
        builder.work_for(name_of(y), "grad")
        facts = facts_of(y)
        is_own_loss = not options.of and len(plan.of) == 1 and facts.rank == 0 and facts.kind is Kind.TENSOR
        yield y, constant(1, facts.dtype) if is_own_loss else interface.add_seed(y)
