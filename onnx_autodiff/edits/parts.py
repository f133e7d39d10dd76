"""Putting a state that was trained on an encoder and a decoder together into each of their files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.edits.adapters import bases_in
from onnx_autodiff.edits.stored_weights import prepare_with_homes, store
from onnx_autodiff.edits.trained import with_trained_state
from onnx_autodiff.edits.untie import Untie
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.edit import reroute
from onnx_autodiff.graph.folders import is_encoder
from onnx_autodiff.graph.joining import IN_ENCODER
from onnx_autodiff.graph.load import load, note_sources, source_files, working_copy
from onnx_autodiff.graph.scopes import final_uses, name_of, value_names
from onnx_autodiff.graph.state import ALPHA, DOWN, HEAD_WEIGHTS, UP
from onnx_autodiff.graph.tensors import Array, digest_of, shallow_copy, stored_tensor, tensor_of
from onnx_autodiff.graph.traits import COPYING, DEQUANTIZERS
from onnx_autodiff.prepare.modules import module_paths

_ON_THE_WAY = COPYING | DEQUANTIZERS | {"Transpose"}
_IN_ONE_FILE = "Export all files again in one run of Optimum, or give -o a name that ends in .onnx for one joined file"


@dataclass(frozen=True)
class _Place:
    """Where a weight is read. The files name their weights differently, but their nodes after the same modules."""

    module: str
    operator: str
    index: int
    is_in_encoder: bool

    def is_like(self, own: _Place) -> bool:
        """An encoder's own file lacks the start of each path."""
        return f".{self.module}".endswith(f".{own.module}") and (self.operator, self.index) == (own.operator, own.index)


@dataclass(frozen=True)
class _Weight:
    name: str
    digest: bytes
    places: list[_Place]
    is_trained: bool


def with_state_in_parts(whole: ir.Model, parts: Sequence[Path], state: Mapping[str, Array]) -> dict[str, ir.Model]:
    """Each of the `parts` by its file's name. `state` is known to fit the `whole`."""
    if HEAD_WEIGHTS[0] in state:
        raise UsageError(
            "a new head has no place in an encoder's or a decoder's file. Give -o a name that ends in .onnx."
        )
    whole = working_copy(whole)
    Untie.shown_by(state, whole).apply(whole)
    weights = [
        _Weight(name, digest_of(tensor_of(value)), _places(final_uses(value, whole, _ON_THE_WAY)), _is_in(state, name))
        for name, value in _arrays_of(whole).items()
    ]
    models = {}
    for file in parts:
        own = [w for w in weights if any(place.is_in_encoder == is_encoder(file) for place in w.places)]
        part = load(file)
        note_sources(part, source_files(whole))
        renamed = _state_of(part, _counterparts(part, own, file), state)
        models[file.name] = with_trained_state(part, renamed, {})[0] if renamed else part
    return models


def _is_in(state: Mapping[str, Array], name: str) -> bool:
    return name in state or name + DOWN in state


def _arrays_of(model: ir.Model) -> dict[str, ir.Value]:
    homes = {name: home for name, home in prepare_with_homes(model)[1].items() if isinstance(home, ir.Value)}
    return {name: home for name, home in homes.items() if (tensor := stored_tensor(home)) and tensor.shape.rank()}


def _places(uses: Sequence[tuple[ir.Node, int]]) -> list[_Place]:
    return [_Place((module_paths(n) or [""])[-1], n.op_type, index, IN_ENCODER in n.meta) for n, index in uses]


def _counterparts(part: ir.Model, weights: Sequence[_Weight], file: Path) -> dict[ir.Value, str]:
    """The trained weight that each tensor of `part` is. One that stands for several is copied for each."""
    equal, found, names = defaultdict(list), dict[ir.Value, str](), value_names(part.graph)
    for weight in weights:
        equal[weight.digest].append(weight)
    trained = [place for weight in weights if weight.is_trained for place in weight.places if place.module]
    for value in _arrays_of(part).values():
        candidates, readers = equal[digest_of(tensor_of(value))], defaultdict(list)
        for node, index in value.uses():
            is_passed_on = index == 0 and node.op_type in _ON_THE_WAY
            places = _places(final_uses(node.outputs[0], part, _ON_THE_WAY) if is_passed_on else [(node, index)])
            fitting = [w for w in candidates if any(a.is_like(b) for a in w.places for b in places)] or candidates
            is_lost = not fitting and tensor_of(value).size > 1 and any(a.is_like(b) for a in trained for b in places)
            if is_lost or (len(fitting) > 1 and any(weight.is_trained for weight in fitting)):
                raise UsageError(f"{file} does not show which trained weight its '{value.name}' is. {_IN_ONE_FILE}.")
            readers[fitting[0].name if fitting and fitting[0].is_trained else None].append((node, index))
        for number, (name, uses) in enumerate(readers.items()):
            own = store(part, names.claim(name_of(value)), shallow_copy(tensor_of(value))) if number else value
            reroute(uses, own)
            found |= {own: name} if name else {}
    return found


def _state_of(part: ir.Model, counterparts: Mapping[ir.Value, str], state: Mapping[str, Array]) -> dict[str, Array]:
    homes = {name: home for name, home in _arrays_of(part).items() if home in counterparts}
    keys = {name: counterparts[home] for name, home in homes.items()}
    keys |= {name + factor: keys[name] + factor for name in bases_in(part, homes) for factor in (DOWN, UP)}
    own = {name: state[key] for name, key in keys.items() if key in state}
    return own | {ALPHA: state[ALPHA]} if any(name.endswith(DOWN) for name in own) else own
