"""The stages that every command runs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import onnx_ir as ir

from onnx_autodiff.derivatives.attribution import add_attributions
from onnx_autodiff.derivatives.explained import aim
from onnx_autodiff.derivatives.gradient import add_gradients, seeds_of
from onnx_autodiff.derivatives.writers import write_derivative
from onnx_autodiff.edits.choose import edit
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.call import complete_calls
from onnx_autodiff.engine.differentiator import Differentiator
from onnx_autodiff.errors import AutodiffWarning
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.blame import blaming_damage
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.options.transforms import options_for, to_stored
from onnx_autodiff.pipeline.analysis import analyse
from onnx_autodiff.pipeline.draft import Draft, finish
from onnx_autodiff.pipeline.preparation import AUTO, add_objective, prepare
from onnx_autodiff.pipeline.rows import chunk_output_layers, with_rows_packed
from onnx_autodiff.pipeline.summary import Summary, stitchings
from onnx_autodiff.pipeline.update import Step, add_marks_of_edits
from onnx_autodiff.recompute.kept import Activations
from onnx_autodiff.targets.convert import convert
from onnx_autodiff.training.examples import examples_of


def derive(command: str, source: ModelLike, keywords: Mapping[str, object]) -> tuple[ir.Model, Summary]:
    options = options_for(command, keywords)
    with blaming_damage(source):
        program = prepare(edit(source, options), options, command)
        explained = aim(program) if command == "explain" else None
        add_objective(program)
        draft = Draft.of(program, analyse(program))
        if explained is None:
            write_neutral_graph(draft)
        else:
            draft.summary.notes.extend(explained.notes)
            add_attributions(program, explained)
        return finish(draft)


def derived(command: str, source: ModelLike, keywords: Mapping[str, object]) -> ir.Model:
    """For a public function, whose caller gets the warnings."""
    model, summary = derive(command, source, keywords)
    for message in summary.warnings:
        warnings.warn(message, AutodiffWarning, stacklevel=3)
    return model


def write_neutral_graph(draft: Draft) -> None:
    """Afterwards the model holds standard operators and primitives, and assumes no runtime."""
    program = draft.program
    if program.options["optimizer"]:
        draft.analysis = with_rows_packed(program, draft.analysis)
    _add_ports(draft)
    if not program.is_plain_gradient:
        _add_derivative(draft)
        return
    draft.activations = Activations(program.model, program.objective.catalogue.stored)
    with Builder(program.model, program.model.graph).active():
        gradients = _differentiate(draft)
        if draft.step is not None:
            draft.step.add_update(gradients)
    complete_calls(program.model)
    auto, cheap = AUTO in program.options["checkpoint"], program.target.recomputes_cheap_values
    draft.activations.recompute(gradients, program.objective.checkpoints, auto=auto, cheap=cheap)


def _add_ports(draft: Draft) -> None:
    """The state, and the values that are exposed."""
    program, analysis = draft.program, draft.analysis
    add_marks_of_edits(program, analysis)
    if program.options["optimizer"]:
        draft.step = Step(program, analysis)
    elif program.options["weights"] == "inputs":
        program.interface.feed_stored(analysis.wrt, Role.WEIGHT)
    for value in program.objective.exposed:
        program.interface.expose(value)


def _differentiate(draft: Draft) -> dict[ir.Value, Tensor]:
    program, analysis, step = draft.program, draft.analysis, draft.step
    may_lack_seeds = program.command == "vjp" and len(program.objective.of) > 1  # The caller then feeds zeros.
    engine = Differentiator(analysis.activity, program.strategy, sparse_seeds=may_lack_seeds)
    if step is None:
        gradients = add_gradients(engine, program, analysis)
    else:
        seeds = seeds_of(program, step.scale.factor if step.scale else None)
        seeds += chunk_output_layers(program, analysis.wrt, analysis.activity, seeds)
        gradients = engine.sweep(program.model.graph, seeds)
    draft.summary.subgraphs.extend(stitchings(engine))
    for value in analysis.wrt:
        if value in analysis.activity and value not in gradients:
            draft.summary.warnings.append(
                f"the gradient of '{value.name}' is zero: the operators that read it ignore it."
            )
    return gradients


def _add_derivative(draft: Draft) -> None:
    job = write_derivative(draft.program, draft.analysis.wrt)
    draft.summary.subgraphs.extend(stitchings(job.stitcher) if job.stitcher else ())
    if job.batch is not None:
        draft.options["examples"] = job.batch.record(draft.program, draft.analysis.wrt)
        for x, layout in job.batch.entry.layouts.items():
            if x.is_graph_input() and layout.axis:
                draft.summary.notes.append(f"The examples lie along axis {layout.axis} of '{x.name}'.")


def with_loss(
    source: ModelLike, keywords: Mapping[str, object]
) -> tuple[ir.Model, manifest.Transform, manifest.Examples]:
    """The source with its loss and no derivative, the record of that loss, and where the data has its examples."""
    options = options_for("grad", keywords)
    with blaming_damage(source):
        program = prepare(edit(source, options), options)
        plain, interface = copy_model(program.model), program.interface
        add_objective(program)
        terms, loss = program.objective.terms, program.objective.loss
        assert loss is not None
        for term in terms:
            interface.expose(term.output)
        with Builder(program.model, program.model.graph).active():
            chunk_output_layers(program, (), (), [])
        examples = examples_of(plain, terms, options)
        convert(program.model, program.target, interface.added)
    stored = to_stored("grad", {**options, "loss": list(map(str, terms))})
    return (
        program.model,
        manifest.Transform("loss", stored, (*interface.inputs,), (*interface.outputs,), terms=loss.records),
        examples,
    )
