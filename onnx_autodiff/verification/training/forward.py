"""The forward model that a training transform differentiates: untied, adapted, in training mode, with its loss.

It is built with the product's own forward code, which holds no derivative. `formulas.py` checks what that adds.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.edits.caches import sliding_nodes
from onnx_autodiff.edits.choose import as_edited
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.manifest import Role, Transform
from onnx_autodiff.graph.scopes import all_nodes, behind, defined_in, name_of, operator_name, values_by_name
from onnx_autodiff.options.transforms import Options, from_stored
from onnx_autodiff.passes.dce import erase_dead_nodes
from onnx_autodiff.passes.declare import declare, declare_inner_values, shield_outputs
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.pipeline.preparation import prepare
from onnx_autodiff.pipeline.recasting import RECASTING
from onnx_autodiff.prepare.branches import inline_decided_branches
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.primitives.registry import lower_primitives
from onnx_autodiff.targets.doubles import with_double_forms
from onnx_autodiff.targets.onnxruntime.portable import make_portable
from onnx_autodiff.training.mode import BATCH_NORM
from onnx_autodiff.training.objective import LOSS, add_loss
from onnx_autodiff.training.terms import Term, recorded_terms


@dataclass(frozen=True)
class BatchNorm:
    """A node that trains. `statistics` names the inputs for its running mean and variance."""

    x: ir.Value
    scale: ir.Value
    bias: ir.Value
    y: ir.Value
    statistics: tuple[str, str]
    epsilon: float
    momentum: float


@dataclass(frozen=True)
class Forward:
    """`targets` maps each input of the loss to the value that it is compared with, which `predictor` returns."""

    model: ir.Model
    predictor: ir.Model
    options: Options
    terms: list[Term]
    targets: dict[ir.Value, ir.Value]
    counters: list[ir.Value]
    batch_norms: list[BatchNorm]
    keeps_outputs: bool
    sources: dict[str, ir.Value]  # By the names that they had before the loss took any
    loss: ir.Value | None
    lessons: list[ir.Value | None]  # For each term, its teacher's output


def is_for_training(transform: Transform) -> bool:
    options = ("loss", "lora", "untie", "batchnorm", "dropout", *RECASTING)
    return bool(transform.edits) or any(map(transform.options.get, options))


def forward_model(source: ir.Model, derived: ir.Model, transform: Transform) -> Forward:
    """Its inputs have the names that they have in the derived model, and it carries their starting state."""
    options = from_stored(transform.options)
    program = prepare(as_edited(source, transform), options, for_reference=True)
    model, interface, mode = program.model, program.interface, program.mode
    has_modes = any(operator_name(node) in ("Dropout", BATCH_NORM) for node in all_nodes(model))
    if transform.step is not None:
        mode.hashes_noise, mode.word = transform.step.has_noise, ir.DataType[transform.step.word]
    mode.set_randomness()
    terms = recorded_terms(transform, derived, model)
    predictor, sources = _predictor(model, terms), values_by_name(model.graph)
    loss = add_loss(model, interface, terms, options, transform.ports(Role.LOSS)[LOSS]) if terms else None
    for role in (Role.WEIGHT, Role.CONSTANT):
        stored = [sources[name] for name in transform.ports(role) if name in sources]
        interface.feed_stored(stored, role, widen=transform.step is not None)
    refresh_facts(model)
    inline_decided_branches(model)
    batch_norms = _batch_norms(model, transform.ports(Role.STATISTIC))
    mode.set_batch_norm({value for node in batch_norms for value in (node.scale, node.bias)})
    refresh_facts(model)

    inputs, outputs = {name_of(v): v for v in model.graph.inputs}, {term.name: term.output for term in terms}
    targets = {inputs[port.name]: outputs[port.value] for port in interface.inputs if port.role is Role.TARGET}
    counters = [inputs[port.name] for port in interface.inputs if port.role is Role.OPTIMIZER]
    make_names_unique(model)
    keeps_outputs = not has_modes or not (options["optimizer"] or options["dropout"] or options["batchnorm"])
    keeps_outputs &= not (options["lora"] and transform.ports(Role.WEIGHT))  # Those adapters are moved off zero.
    keeps_outputs &= not (options["head"] or options["requantize"] or options["input"] or options["free_batch"])
    keeps_outputs &= not sliding_nodes(source)  # The untouched source takes no empty cache.
    return Forward(
        model,
        predictor,
        options,
        terms,
        targets,
        counters,
        batch_norms,
        keeps_outputs and not mode.has_noise,
        sources,
        loss.total if loss else None,
        loss.lessons if loss else [],
    )


def runnable(model: ir.Model) -> ir.Model:
    """A copy that onnxruntime can load."""
    copy = copy_model(model)
    lower_primitives(copy, with_double_forms(copy, {}))
    make_portable(copy)
    shield_outputs(copy)
    declare_inner_values(copy)
    make_names_unique(copy)
    return copy


def _predictor(model: ir.Model, terms: list[Term]) -> ir.Model:
    copy = copy_model(model)
    twins = dict(zip(defined_in(model.graph), defined_in(copy.graph)))
    copy.graph.outputs[:] = list(dict.fromkeys(twins[term.output] for term in terms))
    for value in copy.graph.outputs:
        if not value.is_graph_input():
            declare(value)
    erase_dead_nodes(copy.graph)
    return copy


def _batch_norms(model: ir.Model, statistics: dict[str, str]) -> list[BatchNorm]:
    """Those whose running statistics are state of the derived model."""
    found = []
    for node in model.graph:
        if operator_name(node) == BATCH_NORM:
            x, scale, bias, *stored = filter(None, node.inputs)
            mean, variance = (statistics.get(name_of(behind(value))) for value in stored)
            if mean and variance:
                n = Attributes(node, model.opset_imports)
                settings = n.float("epsilon"), n.float("momentum")
                found.append(BatchNorm(x, scale, bias, node.outputs[0], (mean, variance), *settings))
    return found
