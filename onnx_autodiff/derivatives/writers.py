"""The derivatives beyond the plain gradient: tangents, Jacobians, Hessians, and each example's gradient."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.derivatives.batch import Batch, separate_examples
from onnx_autodiff.derivatives.gradient import seeds_of
from onnx_autodiff.derivatives.jacobians import Jacobians
from onnx_autodiff.derivatives.per_sample import per_sample_gradients
from onnx_autodiff.emit.builder import Builder, current_builder
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.engine import cotangents, diagnosis
from onnx_autodiff.engine.activity import expand_active
from onnx_autodiff.engine.differentiator import Differentiator
from onnx_autodiff.engine.forward import ForwardSweep
from onnx_autodiff.engine.tangents import lower_unknown_primitives
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.prepare.calls import inline_calls
from onnx_autodiff.program import Program
from onnx_autodiff.rules.registry import rule_of
from onnx_autodiff.shapes.facts import Kind, facts_of


def write_derivative(program: Program, wrt: list[ir.Value]) -> Job:
    model, batch = program.model, None
    inline_calls(model, keeps=rule_of)
    if program.options["batched"] or program.options["per_sample"]:
        batch = separate_examples(program, wrt, takes_losses=program.command != "jacobian")
    job = Job(program, wrt, program.objective.of, batch)
    with Builder(model, model.graph).active():
        _WRITERS[program.command](job)
    return job


@dataclass
class Job:
    """`stitcher` is the engine that went through the source's subgraphs, if just one did."""

    program: Program
    wrt: list[ir.Value]
    of: list[ir.Value]
    batch: Batch | None
    stitcher: Differentiator | None = None

    def engine(self, of: list[ir.Value], *, sparse_seeds: bool = False) -> Differentiator:
        """For the model as it is now, which may hold a backward pass."""
        model = self.program.model
        lower_unknown_primitives(model, model.graph, keep_linear=True)
        activity = expand_active(model, model.graph, self.wrt, of)
        diagnosis.refuse_if_blocked(activity)
        return Differentiator(activity, self.program.strategy, sparse_seeds=sparse_seeds)

    def gradients(self, *, apart: bool) -> list[list[ir.Value]]:
        """The gradient of each `x`: a list for each `y` if they are kept `apart`, and otherwise one for them all."""
        program, batch = self.program, self.batch
        engine = self.engine(batch.results if batch else self.of)
        seeds = seeds_of(program)
        seeds = batch.seeds(seeds) if batch else seeds
        totals = [
            engine.sweep(program.model.graph, group) for group in ([[seed] for seed in seeds] if apart else [seeds])
        ]
        return [[cotangents.or_zeros(total, x).value for x in self.wrt] for total in totals]

    def tangents(self, of: list[ir.Value]) -> list[Tensor]:
        program, engine = self.program, self.engine(of)
        # A new builder, since a size that a backward pass read after a Loop cannot feed a tangent that rides in it.
        with Builder(program.model, program.model.graph).active():
            seeds = [(x, program.interface.add_seed(x, "tangent", Role.TANGENT_SEED)) for x in self.wrt]
            known = ForwardSweep(engine)(program.model.graph, seeds)
            return [cotangents.or_zeros(known, y) for y in of]

    def batch_axes(self, values: list[ir.Value]) -> dict[ir.Value, int]:
        for value in values:
            if facts_of(value).kind is not Kind.TENSOR:
                raise UsageError(f"'{value.name}' is no tensor, so it has no Jacobian. Use jvp or grad for it.")
        return {value: self.batch.axis_of(value) for value in values} if self.batch else {}

    def add_block(self, name: str, block: Tensor, role: Role, y: ir.Value, *by: ir.Value) -> None:
        ranks = [facts_of(v).rank if v.shape is None else v.shape.rank() for v in (y, *by)[-2:]]
        hint = None if None in ranks else ir.Shape([None] * (sum(filter(None, ranks)) - bool(self.batch)))
        self.program.interface.add_output(name, block, role, name_of(y), rank_hint=hint, by=tuple(map(name_of, by)))


def _write_jvp(job: Job) -> None:
    for y, tangent in zip(job.of, job.tangents(job.of)):
        job.program.interface.add_derivative(tangent, y, "tangent", Role.TANGENT)
    job.program.model.graph.sort()


def _write_hvp(job: Job) -> None:
    """The tangent of the gradient."""
    (gradients,) = job.gradients(apart=False)
    for x, tangent in zip(job.wrt, job.tangents(gradients)):
        job.program.interface.add_derivative(tangent, x, "hvp", Role.HVP)
    job.program.model.graph.sort()


def _write_jacobian(job: Job) -> None:
    ys, xs = job.of, job.wrt
    jacobians = Jacobians(job.engine(ys, sparse_seeds=True), ys, xs, job.batch_axes([*ys, *xs]))
    modes = {"forward": jacobians.forward, "reverse": jacobians.reverse, "auto": jacobians.auto}
    for (y, x), block in modes[job.program.options["mode"]]().items():
        job.add_block(f"{y.name}_jacobian_{x.name}", block, Role.JACOBIAN, y, x)


def _write_hessian(job: Job) -> None:
    """The Jacobian of the gradient, in forward mode. For its diagonal or its trace, each sweep leaves one number."""
    xs = job.wrt
    axes, gradients = job.batch_axes(xs), job.gradients(apart=True)
    # Two inputs may share one gradient, and yet not the axis of their examples.
    gradients = [[current_builder().copy(g) for g in group] for group in gradients]
    axes |= {g: axes[x] for group in gradients for g, x in zip(group, xs) if axes}
    flat = [g for group in gradients for g in group]
    jacobians = Jacobians(job.engine(flat, sparse_seeds=True), flat, xs, axes)
    if job.program.command == "laplacian" or job.program.options["diagonal"]:
        for y, group in zip(job.of, gradients):
            for g, x in zip(group, xs):
                _add_diagonal(job, jacobians, y, x, jacobians.diagonal(g, x))
        return
    blocks = jacobians.forward()
    for y, group in zip(job.of, gradients):
        for (g, a), b in itertools.product(zip(group, xs), xs):
            name = f"{y.name}_hessian_{a.name}" if a is b else f"{y.name}_hessian_{a.name}_{b.name}"
            job.add_block(name, blocks[g, b], Role.HESSIAN, y, a, b)


def _add_diagonal(job: Job, jacobians: Jacobians, y: ir.Value, x: ir.Value, diagonal: Tensor) -> None:
    if job.program.command == "laplacian":
        role, result, hint = Role.LAPLACIAN, op.ReduceSum(diagonal, [0], keepdims=0), None
    else:
        role, result, hint = Role.HESSIAN, jacobians.laid_out_as(x, diagonal), x.shape
    name = f"{y.name}_{role}_{x.name}"
    job.program.interface.add_output(name, result, role, name_of(y), rank_hint=hint, by=(name_of(x),))


def _write_per_sample(job: Job) -> None:
    program, batch = job.program, job.batch
    assert batch is not None
    activity = expand_active(program.model, program.model.graph, job.wrt, batch.results)
    job.stitcher = Differentiator(activity, program.strategy)
    for x, gradient in per_sample_gradients(job.stitcher.sweep, batch, seeds_of(program), job.wrt).items():
        program.interface.add_output(f"{x.name}_grad", gradient, Role.GRADIENT, name_of(x))


_WRITERS: dict[str, Callable[[Job], None]] = {
    "grad": _write_per_sample,
    "jvp": _write_jvp,
    "hvp": _write_hvp,
    "jacobian": _write_jacobian,
    "hessian": _write_hessian,
    "laplacian": _write_hessian,
}
