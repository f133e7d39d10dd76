"""The stages that ready an edited source, and give it the objective to differentiate."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.derivatives.callees import supply
from onnx_autodiff.derivatives.gradient_nodes import spell_out_gradient_nodes
from onnx_autodiff.edits.choose import Edited
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.engine.tape import FLAT_TAPES
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.load import note_sources
from onnx_autodiff.graph.schemas import plan_opset, written_opset
from onnx_autodiff.options.transforms import Options
from onnx_autodiff.pipeline.recasting import RECASTING, recast
from onnx_autodiff.prepare.pipeline import prepare_in_place
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.prepare.straight_through import pass_straight_through
from onnx_autodiff.primitives.stop import stop_gradient, stopped_earlier
from onnx_autodiff.program import NothingToDifferentiate, Objective, Program
from onnx_autodiff.rules.custom import custom_rules
from onnx_autodiff.targets.target import target_named
from onnx_autodiff.training.mode import Mode
from onnx_autodiff.training.objective import add_loss
from onnx_autodiff.training.terms import parse_terms
from onnx_autodiff.training.variables import Variables

AUTO = "auto"
_LOOPS_CARRY_SEQUENCES = 13  # From this opset on
MARKS_STOPS = "marks_stops"  # Among the recorded options: each stopped value is still marked in the model


def prepare(edited: Edited, options: Options, command: str = "grad", *, for_reference: bool = False) -> Program:
    """Nothing in a reference is derived or fitted to the target, since that is what `verify` has to check."""
    rules, target = custom_rules(options["rules"]), target_named(options["target"])
    if target.opset is not None and options["opset"] not in (None, target.opset):
        raise UsageError(f"{target.title} takes only opset {target.opset}. Leave out --opset.")
    plan_opset(edited.model, target.opset or options["opset"], target.newest_opset)
    is_recast = any(map(options.get, RECASTING))
    model = prepare_in_place(edited.model, *(() if is_recast else (options["dim"], options["input_shape"])))
    as_stored = copy_model(model) if is_recast and options["optimizer"] else None
    if is_recast:
        recast(model, options)
    if command == "vjp" or not target.carries_sequences or written_opset(model) < _LOOPS_CARRY_SEQUENCES:
        model.meta[FLAT_TAPES] = True
    note_sources(model, options["rules"])
    if not for_reference:
        spell_out_gradient_nodes(model, rules)
        for admit in target.admit:
            admit(model)
        supply(model, options["callees"] or {})
    for_inference = copy_model(model) if options["optimizer"] and not for_reference else None
    interface = Interface(model)
    variables = Variables(interface, model.graph.initializers.values())
    mode = Mode(model, variables, options)
    return Program(
        command,
        model,
        options,
        target,
        edited,
        rules,
        interface,
        variables,
        mode,
        for_inference,
        as_stored or for_inference,
    )


def add_objective(program: Program) -> None:
    model, options, history = program.model, program.options, manifest.read(program.model)
    program.mode.set_randomness()
    catalogue = Catalogue(model)
    named = catalogue.in_main_graph("--of", catalogue.select_floats("--of", options["of"], catalogue.outputs))
    terms = parse_terms(options, model, catalogue, named or catalogue.outputs)
    if not (of := [term.output for term in terms] or named or catalogue.outputs):
        raise NothingToDifferentiate("the model has no float output", "Name an inner value with --of")
    exposed = catalogue.in_main_graph("--expose", catalogue.select_all("--expose", options["expose"]))
    kept = catalogue.select_all("--checkpoint", [selector for selector in options["checkpoint"] if selector != AUTO])
    checkpoints = set(catalogue.in_main_graph("--checkpoint", kept)) or None

    stopped = catalogue.select_floats("--stop-gradient", options["stop_gradient"])
    stopped = list(dict.fromkeys([*stopped, *_stopped_earlier(model, history)]))
    for value in stopped:
        if value in of:
            raise UsageError(f"'{value.name}' is both differentiated and stopped. Name other outputs with --of.")
        stop_gradient(value, model)
    straight_through = options["straight_through"] or any(t.options.get("straight_through") for t in history)
    if straight_through:
        pass_straight_through(model)

    loss = add_loss(model, program.interface, terms, options) if terms else None
    of = [loss.total] if loss else of
    program.objective = Objective(catalogue, of, terms, loss, exposed, checkpoints, stopped, straight_through)


def _stopped_earlier(model: ir.Model, history: list[manifest.Transform]) -> list[ir.Value]:
    stopping = [transform for transform in history if transform.options.get("stop_gradient")]
    if not all(transform.options.get(MARKS_STOPS) for transform in stopping):
        raise UsageError(
            "this model was derived with --stop-gradient, and no longer shows where, so its own gradient would "
            "pass there. Derive it again from its source, for the default target."
        )
    return stopped_earlier(model) if stopping else []
