"""`inspect`: what can be selected in a model, and what would block its gradient."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Unpack

import onnx_ir as ir

from onnx_autodiff.edits.choose import edit
from onnx_autodiff.errors import Blocker, NotDifferentiableError
from onnx_autodiff.graph.blame import blaming_damage
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.graph.scopes import all_nodes, defined_in, name_of, operator_name, required_inputs
from onnx_autodiff.options.declare import documented
from onnx_autodiff.options.transforms import GradOptions, options_for
from onnx_autodiff.pipeline.analysis import QUANTIZED, analyse
from onnx_autodiff.pipeline.commands import write_neutral_graph
from onnx_autodiff.pipeline.draft import Draft, finish
from onnx_autodiff.pipeline.preparation import add_objective, prepare
from onnx_autodiff.pipeline.summary import Stitching, ValueInfo, describe
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.program import Analysis, NothingToDifferentiate
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.kernels.fallbacks import Fallback, fallbacks

__all__ = ["Fallback", "InnerInfo", "Inspection", "StoredInfo", "inspect"]


@dataclass(frozen=True)
class StoredInfo(ValueInfo):
    """`skipped` says why `grad` would not differentiate it, and `module` is the PyTorch module that uses it."""

    module: str | None
    skipped: str | None


@dataclass(frozen=True)
class InnerInfo(ValueInfo):
    operator: str


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. The fields are the keys of the command's JSON."""

    opset: int | None
    operators: dict[str, int]
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    weights: list[StoredInfo]
    values: list[InnerInfo]
    subgraphs: list[Stitching] = field(default_factory=list)
    saved_bytes: int | None = None
    fallbacks: list[Fallback] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@documented(GradOptions)
def inspect(model: ModelLike, **options: Unpack[GradOptions]) -> Inspection:
    """Describe `model`, and what `grad` would do with the same options. Blockers are listed, not raised.

    Args:
        model: A path, an `onnx_ir.Model` or an `onnx.ModelProto`.

    Raises:
        AutodiffError: The file or an option is bad.
    """
    settings, source = options_for("grad", options), working_copy(model)
    with blaming_damage(source):
        program = prepare(edit(source, settings), settings)
        report = _described(source, program.model)
        try:
            add_objective(program)
            report = _with_choices(report, analysis := analyse(program))
            # Only building the gradient shows what is saved, and what a rule, the strategy or the target declines.
            write_neutral_graph(draft := Draft.of(program, analysis))
            report = replace(report, saved_bytes=draft.activations.saved_bytes() if draft.activations else None)
            written, summary = finish(draft)
            untaken = [entry for table in program.target.kernels for entry in fallbacks(written, table)]
            return replace(report, subgraphs=summary.subgraphs, fallbacks=untaken)
        except NothingToDifferentiate as error:
            return replace(report, blockers=[error.blocker])
        except NotDifferentiableError as error:
            return replace(report, blockers=list(error.blockers))


def _described(source: ir.Model, prepared: ir.Model) -> Inspection:
    catalogue, graph, own = Catalogue(prepared), prepared.graph, set(map(name_of, defined_in(source.graph)))
    reasons = {**catalogue.stored, **dict.fromkeys(catalogue.quantized, QUANTIZED)}
    weights = [
        StoredInfo(
            **vars(describe(value, "weight")), module=catalogue.module_of(value), skipped=str(why or "not in --wrt")
        )
        for value, why in reasons.items()
    ]
    values = [
        InnerInfo(**vars(describe(value, "inner value")), operator=operator_name(node))
        for node in graph
        for value in node.outputs
        if value.name and value.name in own
        if facts_of(value).is_float and not (value in catalogue.stored or value.is_graph_output())
    ]
    required = {value.name for value in required_inputs(source.graph)}
    return Inspection(
        opset=source.opset_imports.get(""),
        operators=dict(Counter(map(operator_name, all_nodes(source))).most_common()),
        inputs=[describe(value, "input") for value in graph.inputs if value.name in required],
        outputs=[describe(value, "output") for value in graph.outputs],
        weights=weights,
        values=values,
    )


def _with_choices(report: Inspection, analysis: Analysis) -> Inspection:
    reasons = {
        **{v.name: str(why) for v, why in analysis.skipped.items()},
        **dict.fromkeys(v.name for v in analysis.wrt),
    }
    weights = [replace(info, skipped=reasons.get(info.name, info.skipped)) for info in report.weights]
    return replace(report, weights=weights, warnings=analysis.warnings)
