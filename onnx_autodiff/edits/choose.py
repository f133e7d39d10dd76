"""Choosing the edits that the options ask for, or that training needs, and making them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.edits.adapters import Adapters, bases_in
from onnx_autodiff.edits.caches import EmptyCaches
from onnx_autodiff.edits.dropouts import Dropouts, usual_places
from onnx_autodiff.edits.head import Head
from onnx_autodiff.edits.latent import Latent, scale_of
from onnx_autodiff.edits.module_names import pieces_of
from onnx_autodiff.edits.outline import Outline
from onnx_autodiff.edits.peft import from_peft
from onnx_autodiff.edits.record import Edit, replay
from onnx_autodiff.edits.stored_weights import prepare_with_homes
from onnx_autodiff.edits.trained import put_in
from onnx_autodiff.edits.untie import Tie, Untie, copies_in, find_ties, is_running_statistic
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.load import ModelLike, note_sources, working_copy
from onnx_autodiff.graph.manifest import Transform
from onnx_autodiff.graph.scopes import downstream, name_of, values_by_name
from onnx_autodiff.graph.state import ALPHA, DOWN, UNTIED
from onnx_autodiff.options.declare import declared
from onnx_autodiff.options.transforms import Options, from_stored
from onnx_autodiff.prepare.select import WEIGHTS, Catalogue


@dataclass
class Edited:
    """A copy of a source, and what was done to it. Weights go by their names.

    Attributes:
        new_weights: Those that the edits made to be trained.
        unadapted: The matches of `--lora` that could not take an adapter.
        ties: Each weight that was untied, with the copies that were made.
        doubtful: The weights that are still shared, and that an exporter may have merged.
        notes: What was chosen, for the user.
    """

    model: ir.Model
    edits: list[Edit] = field(default_factory=list)
    new_weights: list[str] = field(default_factory=list)
    unadapted: list[str] = field(default_factory=list)
    ties: dict[str, tuple[Tie, list[str]]] = field(default_factory=dict)
    doubtful: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def marks(self, trained: Container[str]) -> list[str]:
        """The names that the state needs beside the `trained` ones, so that `export` edits as training did."""
        changed = (
            made
            for name, made in self.ties.items()
            if any(n in trained or n + DOWN in trained for n in (name, *made[1]))
        )
        untied = [UNTIED + copy for tie, copies in changed if copies_in(tie, trained) != copies for copy in copies]
        return [*(edit.mark for edit in self.edits if isinstance(edit, Head)), *untied]


def updates_weights(options: Options) -> bool:
    return bool(options["optimizer"] or options["lora"] or options["adapter"] or options["weights"] == "inputs")


def edit(source: ModelLike, options: Options, *, separates: bool = True) -> Edited:
    """If the weights are to be updated, `separates` unties those that an exporter surely merged."""
    edited = Edited(working_copy(source))
    if options["head"]:
        _add_head(edited, options["head"], options)
    if options["requantize"]:
        _make_latent(edited, options)
    _untie(edited, options, separates and updates_weights(options))
    if options["add_dropout"]:
        _add_dropouts(edited, options["add_dropout"], options)
    if options["loss"]:
        edited.edits.append(caches := EmptyCaches())
        caches.apply(edited.model)
    if options["lora"] or options["adapter"]:
        _adapt(edited, options)
    return edited


def as_edited(source: ModelLike, transform: Transform | None) -> Edited:
    """`source`, with the edits that `transform` made to it."""
    if transform is not None and transform.edits is None:
        return edit(source, from_stored(transform.options), separates=False)
    edited = Edited(working_copy(source))
    replay((transform and transform.edits) or (), edited.model)
    return edited


def _add_head(edited: Edited, outputs: int, options: Options) -> None:
    outline = Outline(edited.model)
    edited.edits.append(head := Head.chosen(outline, outputs, options["head_from"], options["head_pooling"]))
    edited.notes.append(head.describe(outline))
    edited.new_weights += head.apply(edited.model, outline)


def _make_latent(edited: Edited, options: Options) -> None:
    outline = Outline(edited.model)
    wanted, frozen = (
        {name_of(value) for text in selectors for value in outline.catalogue.select_quantized(text)}
        for selectors in (options["wrt"] or [WEIGHTS], options["freeze"])
    )
    names = [
        name for name, value in outline.values.items() if name in wanted - frozen and scale_of(value, edited.model)
    ]
    if not names:
        raise UsageError("--requantize finds no 8-bit weight to train. Leave it out, or adapt 4-bit ones with --lora.")
    edited.edits.append(latent := Latent(names))
    latent.apply(edited.model)
    edited.new_weights += names


def _add_dropouts(edited: Edited, ratio: float, options: Options) -> None:
    """Only behind what trains, so that a frozen part gives the same values in every epoch."""
    outline = Outline(edited.model)
    catalogue, selectors = outline.catalogue, [*options["wrt"], *options["lora"]] or [WEIGHTS]
    chosen = {*catalogue.select_all("--wrt", selectors, catalogue.weights)}
    chosen |= {value for text in options["lora"] for value in catalogue.select_quantized(text)}
    chosen -= {*catalogue.select_all("--freeze", options["freeze"], catalogue.weights)}
    chosen |= {outline.twins[name] for name in edited.new_weights}
    moving = set(map(name_of, downstream(chosen, outline.prepared.graph)))
    places = [
        name_of(x) for x in usual_places(outline) if any(node.outputs[0].name in moving for node in x.consumers())
    ]
    edited.edits.append(dropouts := Dropouts(places, ratio))
    dropouts.apply(edited.model)
    edited.notes.append(f"Dropout of {ratio:g} was added in {len(places):,} place{'s' * (len(places) != 1)}.")


def _untie(edited: Edited, options: Options, separates: bool) -> None:
    """Running statistics are always untied for training, since each node moves its own."""
    model = edited.model
    ties = find_ties(model)
    chosen = {value for value in ties if options["optimizer"] and is_running_statistic(value, model)}
    suspects = [tie for value, tie in ties.items() if value not in chosen and _is_suspect(tie)]
    names = {value: name_of(value) for value in ties}
    if options["untie"] or options["tie"] or (suspects and separates):
        prepared, homes = prepare_with_homes(model)
        catalogue = Catalogue(prepared)
        names |= {home: name for name, home in homes.items() if home in ties}
        by_name = {name: value for value, tie in ties.items() for name in (names[value], *tie.copies)}
        chosen |= _shared(options["untie"], "--untie", catalogue, by_name)
        settled = chosen | _shared(options["tie"], "--tie", catalogue, by_name)
        weights = {by_name.get(name_of(value)) for value in catalogue.weights} - settled
        suspects = [tie for tie in suspects if tie.weight in weights]
    copies = {name for tie in suspects if separates for name in tie.merged()}
    copies |= {name for value in chosen for name in ties[value].copies}
    for value, tie in ties.items():
        if made := [name for name in tie.copies if name in copies]:
            edited.ties[names[value]] = tie, made
    if copies:
        edited.edits.append(untie := Untie(sorted(copies)))
        untie.apply(model)
        ties = find_ties(model)
    edited.doubtful = [names[tie.weight] for tie in suspects if tie.weight in ties and _is_suspect(ties[tie.weight])]


def _is_suspect(tie: Tie) -> bool:
    return bool(tie.merged()) or tie.is_doubtful()


def _shared(selectors: Sequence[str], option: str, catalogue: Catalogue, ties: Mapping[str, ir.Value]) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for selector in selectors:
        matches = map(name_of, catalogue.select(selector, option, catalogue.weights))
        if not (shared := {ties[name] for name in matches if name in ties}):
            raise UsageError(f"{option} '{selector}' matches no weight with several readers. Leave it out.")
        found |= shared
    return found


def _adapt(edited: Edited, options: Options) -> None:
    """With `--adapter`, it adds that one's weights and alpha to the `options`, where later stages look for them."""
    start = from_peft(Path(options["adapter"]), pieces_of(edited.model)) if options["adapter"] else {}
    ranks = {name.removesuffix(DOWN): len(array) for name, array in start.items() if name.endswith(DOWN)}
    if start:
        note_sources(edited.model, Path(options["adapter"] or "").iterdir())
        options["lora"], options["lora_alpha"] = (*options["lora"], *ranks), float(start.pop(ALPHA))
    prepared, homes = prepare_with_homes(edited.model)
    catalogue, bases = Catalogue(prepared), bases_in(edited.model, homes)
    matched = dict.fromkeys(name for text in options["lora"] for name in _matches(text, catalogue) if name in homes)
    matched = {name: None for name in matched if name not in edited.new_weights}
    if bases.keys().isdisjoint(matched):
        raise UsageError(
            f"--lora matches {list_names(matched) or 'no weight'}, which no MatMul, Gemm or Conv reads as its matrix. "
            f"Name one that can take an adapter: {list_names(bases) or 'this model has none'}."
        )
    weights = [name for name in matched if name in bases]
    ranks = _ranks(options["lora_ranks"], weights, catalogue) | ranks
    adapters = Adapters(weights, options["lora_rank"], options["lora_alpha"], ranks, options["lora_dropout"])
    edited.edits.append(adapters)
    edited.new_weights += adapters.apply(edited.model, homes)
    edited.unadapted = [name for name in matched if name not in bases]
    values = values_by_name(edited.model.graph) if start else {}
    for name, array in start.items():
        put_in(values[name], name, array)


def _ranks(settings: Iterable[str], weights: list[str], catalogue: Catalogue) -> dict[str, int]:
    """The last selector that matches a weight decides."""
    ranks: dict[str, int] = {}
    for selector, _, rank in (text.rpartition("=") for text in settings):
        matches = [name for name in _matches(selector, catalogue) if name in weights] if selector else []
        if not matches:
            raise UsageError(f"--lora-ranks takes SELECTOR=N, and '{selector or rank}' matches no adapted weight.")
        ranks |= dict.fromkeys(matches, declared(Options)["lora_rank"].checked(rank))
    return ranks


def _matches(selector: str, catalogue: Catalogue) -> list[str]:
    quantized, selected = catalogue.select_quantized(selector), catalogue.select(selector, "--lora", catalogue.weights)
    # The scales of a quantized weight share its module, and are not worth listing as skipped.
    return list(map(name_of, [*(v for v in selected if not quantized or v in catalogue.weights), *quantized]))
