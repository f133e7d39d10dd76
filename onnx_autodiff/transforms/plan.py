"""Deciding what to differentiate, and finding all that stands in the way, before anything is built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff import targets
from onnx_autodiff.engine import diagnosis
from onnx_autodiff.engine.activity import Activity, expand_active
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.errors import Blocker, UsageError
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.prepare.branches import inline_decided_branches
from onnx_autodiff.prepare.pipeline import prepare, refresh_facts
from onnx_autodiff.prepare.select import INPUTS, WEIGHTS, Catalogue
from onnx_autodiff.prepare.straight_through import pass_straight_through
from onnx_autodiff.prepare.weights import NotAWeight
from onnx_autodiff.primitives.stop import stop_gradient
from onnx_autodiff.rules.files import load_rules
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.shapes.infer import mark_variable
from onnx_autodiff.training.homes import fingerprint
from onnx_autodiff.training.mode import Mode
from onnx_autodiff.training.objective import Term, add_loss, parse_terms
from onnx_autodiff.training.options import ALPHA
from onnx_autodiff.training.ties import seemingly_merged
from onnx_autodiff.training.variables import Variables
from onnx_autodiff.transforms.callees import supply
from onnx_autodiff.transforms.options import GradOptions
from onnx_autodiff.transforms.trainable import make_trainable

FROZEN, UNADAPTED = "frozen", "cannot take an adapter"


class NothingToDifferentiate(UsageError):
    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.blocker = Blocker("", "", "", reason, remedy)

    def __str__(self) -> str:
        return str(self.blocker)


@dataclass(frozen=True)
class Plan:
    model: ir.Model
    catalogue: Catalogue
    wrt: list[ir.Value]
    of: list[ir.Value]
    stopped: list[ir.Value]
    exposed: list[ir.Value]
    skipped: dict[ir.Value, str]
    activity: Activity
    blockers: list[Blocker]
    warnings: list[str]
    interface: Interface
    variables: Variables
    mode: Mode
    terms: list[Term]
    undecayed: list[ir.Value]
    fingerprint: str


def make_plan(source: ModelLike, options: GradOptions) -> Plan:
    if options.checkpoint:
        raise UsageError("--checkpoint is not available yet. Leave it out.")
    load_rules(options.rules)
    trainable = make_trainable(source, options)
    model = prepare(trainable.model, options.dim, options.input_shape)
    targets.admit(model, options.target)
    supply(model, options.callees or {})
    identity, interface = fingerprint(model) if options.optimizer else "", Interface(model)
    variables = Variables(interface)
    mode = Mode(model, variables, options)
    mode.set_dropout()
    catalogue = Catalogue(model)
    of = _in_main_graph(model, "--of", _floats("--of", _select(catalogue, "--of", options.of, catalogue.outputs)))
    of = of or catalogue.outputs
    if terms := parse_terms(options, catalogue, of):
        of = [term.output for term in terms]
    if not of:
        raise NothingToDifferentiate("the model has no float output", "Name an inner value with --of")
    exposed = _in_main_graph(model, "--expose", _select(catalogue, "--expose", options.expose))
    stopped = _floats("--stop-gradient", _select(catalogue, "--stop-gradient", options.stop_gradient))
    for value in stopped:
        if value in of:
            raise UsageError(f"'{value.name}' is both differentiated and stopped. Name other outputs with --of.")
        stop_gradient(value, model)
    if options.straight_through:
        pass_straight_through(model)
    if terms:
        of = [add_loss(model, interface, terms, options)]

    usual = [*catalogue.weights, *catalogue.inputs]
    frozen = set(_select(catalogue, "--freeze", options.freeze, usual))
    named = set(_select(catalogue, "--wrt", [s for s in options.wrt if s not in (WEIGHTS, INPUTS)], usual))
    candidates = _in_main_graph(model, "--wrt", _floats("--wrt", _select(catalogue, "--wrt", options.wrt, usual)))
    candidates = list(dict.fromkeys([*candidates, *_select(catalogue, "--lora", trainable.adapters)]))
    by_weights = None if options.wrt or options.lora else _analyse(model, catalogue.weights, of)
    if by_weights is not None:
        has_weights = options.optimizer or not by_weights.useful.isdisjoint(catalogue.weights)
        candidates = catalogue.weights if has_weights else catalogue.inputs or catalogue.weights
    chosen = [value for value in candidates if value not in frozen]
    if not chosen:
        cause = "--freeze leaves nothing" if candidates else "the model has no weight and no float input"
        raise NothingToDifferentiate(f"{cause} to differentiate", "Choose values with --wrt")

    if options.optimizer and (loose := [value for value in chosen if value not in catalogue.stored]):
        raise UsageError(f"--optimizer trains stored weights, and '{loose[0].name}' is none. Leave it out of --wrt.")

    activity = by_weights if by_weights is not None and chosen == catalogue.weights else _analyse(model, chosen, of)
    if mode.set_batch_norm(activity):
        refresh_facts(model)
        activity = _analyse(model, chosen, of)
    wrt = [value for value in chosen if value in activity or value in named]
    skipped: dict[ir.Value, str] = {value: FROZEN for value in candidates if value in frozen}
    skipped |= {value: NotAWeight.UNREACHED for value in chosen if value not in activity and value not in named}
    skipped |= {v: UNADAPTED for v in _select(catalogue, "--lora", trainable.unadapted) if v not in candidates}
    if not (options.wrt or options.lora) or WEIGHTS in options.wrt:
        skipped |= {value: reason for value, reason in catalogue.stored.items() if reason and value not in named}
    skipped = {value: reason for value, reason in skipped.items() if value not in variables}

    blockers, warnings = diagnosis.blockers(activity), [*diagnosis.flat_warnings(activity), *mode.warnings]
    if merged := seemingly_merged(
        (value for value in wrt if value in catalogue.stored and value.name not in trainable.adapters), catalogue
    ):
        warnings.append(
            f"the exporter may have merged equal weights into {diagnosis.some(map(name_of, merged))}: "
            "several layers read each, and share one gradient. Separate them with --untie, as in --untie @weights."
        )
    lost = [value for value in wrt or chosen if value not in activity]
    if lost and options.allow_zero:
        wrt, skipped = wrt or chosen, {value: why for value, why in skipped.items() if value not in lost}
        warnings.append(f"no gradient reaches {diagnosis.some(v.name or '' for v in lost)}, so zeros are returned.")
    else:
        remedy = "Leave it out of --wrt, or accept zeros with --allow-zero"
        blockers += [diagnosis.unreached(value, activity, remedy) for value in lost]
    if options.lora and (options.optimizer or options.weights == "inputs"):
        # As part of the state, it tells `export` how much the adapters count.
        carry = variables.of_stored if options.optimizer else interface.feed_stored
        carry(_select(catalogue, "--lora", [ALPHA]), Role.CONSTANT)
    exempt = set(_select(catalogue, "--no-decay", options.no_decay, catalogue.weights))
    undecayed = [value for value in wrt if value in exempt]
    return Plan(
        model,
        catalogue,
        wrt,
        of,
        stopped,
        exposed,
        skipped,
        activity,
        blockers,
        warnings,
        interface,
        variables,
        mode,
        terms,
        undecayed,
        identity,
    )


def _select(
    catalogue: Catalogue, option: str, selectors: Sequence[str], preferred: Sequence[ir.Value] = ()
) -> list[ir.Value]:
    return list(dict.fromkeys(value for text in selectors for value in catalogue.select(text, option, preferred)))


def _floats(option: str, values: list[ir.Value]) -> list[ir.Value]:
    for value in values:
        if not facts_of(value).is_float:
            raise UsageError(
                f"{option} '{value.name}' holds {facts_of(value).dtype.name.lower()}, and only floats have a gradient. "
                "Name a float value instead, such as the embedding that token ids select."
            )
    return values


def _in_main_graph(model: ir.Model, option: str, values: list[ir.Value]) -> list[ir.Value]:
    for value in values:
        if value.graph is not model.graph:
            raise UsageError(
                f"{option} '{value.name}' is computed inside a subgraph or function, which may run any number of "
                "times. Name a weight, or a value of the main graph."
            )
    return values


def _analyse(model: ir.Model, wrt: list[ir.Value], of: list[ir.Value]) -> Activity:
    # A value that is differentiated may be changed, so nothing may take its stored numbers for granted.
    if known := [value for value in wrt if facts_of(value).content is not None]:
        for value in Activity(model, model.graph, known, of).useful.intersection(known):
            mark_variable(value)
        refresh_facts(model)
    inline_decided_branches(model)
    return expand_active(model, model.graph, wrt, of)
