"""The edits that training makes to the source itself: untying weights, and adding adapters and empty caches."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_autodiff.engine.diagnosis import some
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.lineage import lineage_of
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.graph.manifest import Transform
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.prepare.select import WEIGHTS, Catalogue
from onnx_autodiff.training.caches import default_to_empty_caches
from onnx_autodiff.training.homes import prepare_with_homes
from onnx_autodiff.training.lora import Base, Branches, base_of, fresh_adapter
from onnx_autodiff.training.options import ALPHA, TrainingOptions
from onnx_autodiff.training.ties import find_ties, is_running_statistic, untie

_EDITING = ("untie", "loss", "optimizer", "lora", "lora_rank", "lora_alpha")
_QUANTIZER_SUFFIX = re.compile(r"_(Q\d|DQ_Q\d|Bnb4|quantized)$")


@dataclass(frozen=True)
class Trainable:
    """`adapters` names the new weights, and `unadapted` the matches of `--lora` that could not take one."""

    model: ModelLike
    adapters: list[str] = field(default_factory=list)
    unadapted: list[str] = field(default_factory=list)


def make_trainable(source: ModelLike, options: TrainingOptions) -> Trainable:
    if not (options.untie or options.loss or options.lora):
        return Trainable(source)
    model = working_copy(source)
    _untie(model, options)
    if options.loss:
        default_to_empty_caches(model)
    return _adapt(model, options) if options.lora else Trainable(model)


def options_in(transform: Transform) -> TrainingOptions:
    """Those with which `make_trainable` repeats its edits."""
    return TrainingOptions(**{name: transform.options[name] for name in _EDITING if name in transform.options})


def _untie(model: ir.Model, options: TrainingOptions) -> None:
    """Running statistics are always untied for training, since each node moves its own."""
    ties = find_ties(model)
    chosen = {value for value in ties if options.optimizer and is_running_statistic(value, model)}
    if options.untie:
        prepared, homes = prepare_with_homes(model)
        catalogue = Catalogue(prepared)
        by_name = {name: home for name, home in homes.items() if home in ties}
        by_name |= {name: value for value, copies in ties.items() for name in copies}
        for selector in options.untie:
            matches = map(name_of, catalogue.select(selector, "--untie", catalogue.weights))
            if not (shared := {by_name[name] for name in matches if name in by_name}):
                raise UsageError(f"--untie '{selector}' matches no weight with several readers. Leave it out.")
            chosen |= shared
    untie(model, {value: copies for value, copies in ties.items() if value in chosen})


def _adapt(model: ir.Model, options: TrainingOptions) -> Trainable:
    prepared, homes = prepare_with_homes(model)
    catalogue = Catalogue(prepared)
    # A function's own weights cannot see an adapter that the main graph stores.
    private = {function.graph for function in model.functions.values()}
    bases = {name: base for name, home in homes.items() if home.graph not in private and (base := base_of(home))}
    floats, lineage = set(map(name_of, catalogue.stored)), lineage_of(model)
    aliases = {name: _aliases(name, base, catalogue, lineage) for name, base in bases.items() if name not in floats}
    matched = dict.fromkeys(n for text in options.lora for n in _matches(text, catalogue, aliases) if n in homes)
    if bases.keys().isdisjoint(matched):
        raise UsageError(
            f"--lora matches {some(matched) or 'no weight'}, which no MatMul, Gemm or Conv reads as its matrix. "
            f"Name one that can take an adapter: {some(bases) or 'this model has none'}."
        )
    if ALPHA in homes:
        raise UsageError(f"the model already stores '{ALPHA}'. Give the source, not a model derived with --lora.")
    branches = Branches(model, options.lora_alpha)
    adapters = [
        name_of(factor)
        for name in filter(bases.__contains__, matched)
        for factor in branches.add(bases[name], fresh_adapter(name, bases[name], options.lora_rank))
    ]
    return Trainable(model, adapters, [name for name in matched if name not in bases])


def _matches(selector: str, catalogue: Catalogue, aliases: Mapping[str, list[str]]) -> list[str]:
    """The catalogue knows only float weights, so the quantized ones come with their `aliases`."""
    quantized = [
        name
        for name, known_as in aliases.items()
        if selector in (WEIGHTS, *known_as) or any(fnmatch.fnmatchcase(alias, selector) for alias in known_as)
    ]
    try:
        selected = catalogue.select(selector, "--lora", catalogue.weights)
    except UsageError as error:
        if quantized:
            return quantized
        if aliases:
            known = some(known_as[-1] for known_as in aliases.values())
            raise UsageError(f"{error} The quantized weights answer to {known}.") from error
        raise
    # The scales of a quantized weight share its module, and are not worth listing as skipped.
    return [*(name_of(value) for value in selected if not quantized or value in catalogue.weights), *quantized]


def _aliases(name: str, base: Base, catalogue: Catalogue, lineage: Mapping[str, list[str]]) -> list[str]:
    """A quantized weight answers to the names that it had as a float one, and to the modules around it."""
    former = _QUANTIZER_SUFFIX.sub("", name)
    modules = filter(None, (catalogue.module_of(site.node.outputs[0]) for site in base.sites))
    paths = [*lineage.get(former, ()), *(f"{module}.weight" for module in modules)]
    return [name, former, *(outer for path in paths for outer in itertools.accumulate(path.split("."), "{}.{}".format))]
