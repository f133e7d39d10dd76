"""Deciding what to differentiate by, and finding all that stands in the way, before anything is built."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_autodiff.edits.choose import updates_weights
from onnx_autodiff.engine import diagnosis
from onnx_autodiff.engine.activity import Activity, expand_active
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.scopes import all_nodes, name_of
from onnx_autodiff.graph.state import DOWN
from onnx_autodiff.prepare.branches import inline_decided_branches
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.prepare.recognise import recognise_layers
from onnx_autodiff.prepare.recognise.cancelling import smooth_cancelling_pairs
from onnx_autodiff.prepare.select import INPUTS, WEIGHTS
from onnx_autodiff.prepare.weights import NotAWeight
from onnx_autodiff.program import Analysis, NothingToDifferentiate, Program
from onnx_autodiff.rules.custom import bind_rules
from onnx_autodiff.rules.registry import has_own_rule
from onnx_autodiff.shapes.infer import mark_variable, try_to_mark_variable

FROZEN, UNADAPTED = "frozen", "cannot take an adapter"
QUANTIZED = "quantized, so it needs --lora or --requantize"


def analyse(program: Program) -> Analysis:
    options, catalogue = program.options, program.objective.catalogue
    weights, usual = catalogue.weights, [*catalogue.weights, *catalogue.inputs]
    frozen = set(catalogue.select_all("--freeze", options["freeze"], usual))
    named = set(catalogue.select_all("--wrt", [s for s in options["wrt"] if s not in (WEIGHTS, INPUTS)], usual))
    candidates = catalogue.in_main_graph("--wrt", catalogue.select_floats("--wrt", options["wrt"], usual))
    made = catalogue.select_all("--wrt", program.edited.new_weights)
    _simplify(program, named)

    is_default = not (options["wrt"] or options["lora"])
    by_weights = _activity(program, weights) if is_default else None
    if by_weights is not None:
        has_weights = options["optimizer"] or not by_weights.useful.isdisjoint(weights)
        candidates = weights if has_weights else catalogue.inputs or weights
    candidates = list(dict.fromkeys([*candidates, *made]))
    chosen = [value for value in candidates if value not in frozen]
    _check_choice(program, chosen, is_frozen=bool(candidates))
    activity = by_weights if by_weights and chosen == weights else _activity(program, chosen)
    # A BatchNormalization trains if its weights do, so this part of the training mode must wait until now.
    if program.mode.set_batch_norm(activity):
        refresh_facts(program.model)
        activity = _activity(program, chosen)

    wrt = [value for value in chosen if value in activity or value in named]
    blockers = diagnosis.blockers(activity)
    warnings = [*diagnosis.flat_warnings(activity), *program.mode.warnings, *_doubts(program, wrt)]
    lost = [value for value in wrt or chosen if value not in activity]
    if lost and options["allow_zero"]:
        wrt = wrt or chosen
        warnings.append(f"no gradient reaches {list_names(map(name_of, lost))}, so zeros are returned.")
    else:
        remedy = "Leave it out of --wrt, or accept zeros with --allow-zero"
        blockers += [diagnosis.unreached(value, activity, remedy) for value in lost]

    reasons: dict[ir.Value, str] = dict.fromkeys(catalogue.select_all("--lora", program.edited.unadapted), UNADAPTED)
    reasons |= {value: FROZEN if value in frozen else NotAWeight.UNREACHED for value in candidates}
    if is_default or WEIGHTS in options["wrt"]:
        reasons |= {value: why for value, why in catalogue.stored.items() if why and value not in named}
        reasons |= dict.fromkeys(catalogue.quantized, QUANTIZED)
    trained, spared = set(wrt), set(catalogue.select_all("--no-decay", options["no_decay"], weights))
    skipped = {value: why for value, why in reasons.items() if value not in trained and value not in program.variables}
    undecayed = [value for value in wrt if value in spared]
    return Analysis(wrt, activity, skipped, undecayed, _rate_scales(program, wrt), blockers, warnings)


def _rate_scales(program: Program, wrt: list[ir.Value]) -> dict[ir.Value, float]:
    """A weight that several selectors match gets the product of their factors."""
    scales: dict[ir.Value, float] = {}
    for text in program.options["rate_scale"]:
        selector, _, factor = text.rpartition("=")
        if not selector or not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", factor):
            raise UsageError(f"--rate-scale takes SELECTOR=F, such as 'new_head.*=10', not '{text}'.")
        if not (matches := [v for v in program.objective.catalogue.select(selector, "--rate-scale", wrt) if v in wrt]):
            raise UsageError(f"--rate-scale '{selector}' matches no weight that trains. Leave it out.")
        scales |= {value: scales.get(value, 1) * float(factor) for value in matches}
    return scales


def _simplify(program: Program, named: set[ir.Value]) -> None:
    """No rewrite may hide a value that is named, or a node that has a rule of the user's."""
    model = program.model
    bind_rules(model, program.rules)
    custom = [node for node in all_nodes(model) if has_own_rule(node)] if program.rules else []
    pinned = named.union(value for node in custom for value in node.outputs)
    smooth_cancelling_pairs(model, pinned)
    if program.is_one_backward_pass:  # The rule for a whole layer gives first derivatives in reverse mode alone.
        recognise_layers(model, pinned)


def _activity(program: Program, wrt: list[ir.Value]) -> Activity:
    model, of = program.model, program.objective.of
    # A value that is differentiated may be changed, so nothing may take its stored numbers for granted.
    if known := [value for value in wrt if not try_to_mark_variable(value, model)]:
        for value in Activity(model, model.graph, known, of).useful.intersection(known):
            mark_variable(value)
        refresh_facts(model)
    inline_decided_branches(model)
    return expand_active(model, model.graph, wrt, of, program.rules)


def _check_choice(program: Program, chosen: list[ir.Value], *, is_frozen: bool) -> None:
    catalogue, is_step = program.objective.catalogue, program.options["optimizer"]
    if is_step and (loose := [value for value in chosen if value not in catalogue.stored]):
        raise UsageError(f"--optimizer trains only weights, and '{loose[0].name}' is none. Leave it out of --wrt.")
    if chosen:
        return
    if is_frozen:
        raise NothingToDifferentiate("--freeze leaves nothing to differentiate", "Choose values with --wrt")
    if catalogue.quantized:
        raise NothingToDifferentiate(
            "the model's weights are all quantized",
            "Train adapters on them with --lora, or 8-bit ones themselves with --requantize",
        )
    if is_step:
        raise NothingToDifferentiate("the model has no weight to train", "Name a stored tensor with --wrt")
    raise NothingToDifferentiate(
        "the model has no weight and no float input to differentiate", "Choose values with --wrt"
    )


def _doubts(program: Program, wrt: list[ir.Value]) -> list[str]:
    trained = {name_of(value).removesuffix(DOWN) for value in wrt}
    if not (merged := list_names(name for name in program.edited.doubtful if name in trained)):
        return []
    cause = f"the exporter may have merged equal weights into {merged}: several layers read each"
    if updates_weights(program.options):
        raise UsageError(
            f"{cause}. Give --untie to train them apart, or --tie to keep them shared, as in --untie @weights."
        )
    return [f"{cause}, and share one gradient. Separate them with --untie, as in --untie @weights."]
