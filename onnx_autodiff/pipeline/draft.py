"""A derivative while it is written, and the last stage, which converts and records it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_autodiff.edits.record import records_of
from onnx_autodiff.errors import NotDifferentiableError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.schemas import written_opset
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.options.transforms import to_stored
from onnx_autodiff.pipeline.preparation import MARKS_STOPS
from onnx_autodiff.pipeline.summary import Summary, summarise
from onnx_autodiff.pipeline.update import Step
from onnx_autodiff.program import Analysis, Program
from onnx_autodiff.recompute.kept import Activations
from onnx_autodiff.targets.convert import convert


@dataclass
class Draft:
    """`options` are as they will be recorded. The stages add to them, and to the summary."""

    program: Program
    analysis: Analysis
    options: dict[str, Any]
    summary: Summary
    step: Step | None = None
    activations: Activations | None = None

    @classmethod
    def of(cls, program: Program, analysis: Analysis) -> Draft:
        """It notes the source's names, some of which the new inputs and outputs are about to take."""
        if analysis.blockers:
            raise NotDifferentiableError(analysis.blockers)
        return cls(program, analysis, _recorded(program, analysis), summarise(program, analysis))


def finish(draft: Draft) -> tuple[ir.Model, Summary]:
    program, interface, loss = draft.program, draft.program.interface, draft.program.objective.loss
    convert(program.model, program.target, interface.added)
    if (opset := program.model.opset_imports[""]) > (planned := written_opset(program.model)):
        draft.summary.notes.append(f"It is written at opset {opset}. --opset {planned} lists the nodes that need that.")
    ports, step = (tuple(interface.inputs), tuple(interface.outputs)), draft.step.record() if draft.step else None
    terms, edits = loss.records if loss else [], records_of(program.edited.edits)
    manifest.append(program.model, manifest.Transform(program.command, draft.options, *ports, step, terms, edits))
    return program.model, draft.summary.with_interface(program.model)


def _recorded(program: Program, analysis: Analysis) -> dict[str, Any]:
    """The options, with each selector resolved to the names that it matched."""
    options, objective = program.options, program.objective
    matches = {
        "wrt": analysis.wrt,
        "of": objective.of,
        "stop_gradient": objective.stopped,
        "expose": objective.exposed,
        "no_decay": analysis.undecayed,
    }
    resolved = {
        **options,
        **{option: list(map(name_of, values)) for option, values in matches.items()},
        "weights": options["weights"] or ("inputs" if options["optimizer"] else "embedded"),
        "loss": list(map(str, objective.terms)),
        "straight_through": objective.straight_through,
        "rate_scale": [f"{value.name}={factor}" for value, factor in analysis.rate_scales.items()],
        "teacher": next((term.teacher.name for term in objective.terms if term.teacher), None),
        "adapter": options["adapter"] and Path(options["adapter"]).name,
        "callees": list(options["callees"] or ()),
        "rules": [Path(file).name for file in options["rules"]],
    }
    return to_stored(program.command, resolved) | {MARKS_STOPS: program.target.keeps_marks}
