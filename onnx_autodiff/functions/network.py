"""A source as a function of its inputs, its weights and a seed, in training mode or out of it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.edits.choose import edit
from onnx_autodiff.edits.trained import with_trained_state
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.functions.differentiable import Differentiable, Names
from onnx_autodiff.graph import state
from onnx_autodiff.graph.blame import blaming_damage
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.proto import to_proto
from onnx_autodiff.graph.randomness import draws
from onnx_autodiff.graph.scopes import all_nodes, behind, name_of, required_inputs, standard
from onnx_autodiff.graph.tensors import Array, map_tensors, read, stored_tensor, tensor_of
from onnx_autodiff.options.declare import changed, declared, filled
from onnx_autodiff.options.running import FunctionOptions
from onnx_autodiff.options.transforms import VjpOptions, options_for
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.pipeline.preparation import prepare
from onnx_autodiff.prepare.expand.classical import ML
from onnx_autodiff.prepare.expand.registry import expand_foreign
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.program import Program
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.training.mode import BATCH_NORM

_Given = TypeVar("_Given")

_FOR_EACH_DERIVATIVE = ("stop_gradient", "straight_through", "stitch", "checkpoint", "rules")
_NOT_TAKEN = ("target", "opset", "weights", "expose", "allow_zero", "callees")


@dataclass(frozen=True)
class Setting:
    """`dropout` is that option. A BatchNormalization trains if its scale or bias is among the `norms`.

    None leaves either as the file has it.
    """

    dropout: str | None = None
    norms: frozenset[str] | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class Variant:
    """The function in one setting. It also takes random int32 `seeds`, and gives each of the `statistics` anew."""

    function: Differentiable
    types: dict[str, np.dtype[Any]]
    seeds: Names
    statistics: dict[str, str]


class Network:
    """Its `weights` are those that `wrt` names. Without that, they are all, unless the model `stays_frozen`."""

    def __init__(self, source: ModelLike, keywords: Mapping[str, object], *, stays_frozen: bool = False) -> None:
        self._options = filled(FunctionOptions, keywords)
        if idle := [option.name for option in changed(FunctionOptions, self._options) if option.name in _NOT_TAKEN]:
            raise UsageError(f"{idle[0]}= is for a model that is written to a file. Leave it out.")
        self._source, self._keywords, self._stays_frozen = working_copy(source), dict(keywords), stays_frozen
        self.variant = functools.cache(self._variant)
        program, weights, statistics = self._prepared(Setting())
        graph, nodes = program.model.graph, all_nodes(program.model)
        self.weights, self.statistics = ({name_of(v): _array(v) for v in own} for own in (weights, statistics))
        self.inputs, self.outputs = required_inputs(graph), tuple(map(name_of, graph.outputs))
        self.optional = [name_of(value) for value in graph.inputs if value.is_initializer() and value not in weights]
        self.varied = Catalogue(program.model).select_floats("--wrt", self._options["wrt"], [*weights, *self.inputs])
        self.float_types = {
            facts_of(x).dtype.numpy() for x in (*weights, *statistics, *self.inputs) if facts_of(x).is_float
        }
        norms = standard(nodes, BATCH_NORM)
        self.norms = frozenset(name_of(behind(x)) for node in norms for x in node.inputs[1:3] if x)
        self.has_dropout = bool(dropouts := standard(nodes, "Dropout"))
        self.is_training = any(map(draws, dropouts)) or any(node.attributes.get_int("training_mode") for node in norms)
        self._marks = {mark: np.zeros((), np.int32) for mark in program.edited.marks(self.weights)}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the whole source, also what lies in other files."""
        map_tensors(
            copy := copy_model(self._source), lambda tensor: ir.tensor(read(tensor), tensor.dtype, name=tensor.name)
        )
        return functools.partial(Network, stays_frozen=self._stays_frozen), (to_proto(copy), self._keywords)

    def named(
        self, positional: Sequence[_Given], named: Mapping[str, _Given], but: Collection[str] = ()
    ) -> dict[str, _Given]:
        """The arguments of a call, by the names of the model's inputs."""
        names = [name for name in map(name_of, self.inputs) if name not in but]
        given = dict(zip(names, positional))
        odd = [name for name in named if name in given or name not in (*names, *self.optional)]
        if odd or len(positional) > len(names) or not {*given, *named}.issuperset(names):
            got = f"{len(positional)} by position" + f", and {list_names(named)} by name" * bool(named)
            raise UsageError(f"the model takes {list_names(names) or 'nothing more'}, and got {got}. Give each once.")
        return given | dict(named)

    def exported(self, arrays: Mapping[str, Array]) -> ir.Model:
        return (
            with_trained_state(self._source, {**arrays, **self._marks}, {})[0] if arrays else copy_model(self._source)
        )

    def _prepared(self, setting: Setting) -> tuple[Program, list[ir.Value], list[ir.Value]]:
        """As for a step, whose draws are hashes. Also returns the weights and the running statistics."""
        options = options_for("vjp", {name: self._options.get(name) for name in declared(VjpOptions)})
        options.update({"optimizer": "sgd", "dropout": setting.dropout, "dtype": setting.dtype or options["dtype"]})
        with blaming_damage(self._source):
            program = prepare(edit(self._source, options), options)
            expand_foreign(model := program.model, ML)
        catalogue = Catalogue(model)
        usual = [*catalogue.weights, *catalogue.inputs]
        chosen = catalogue.select_floats("--wrt", options["wrt"], usual) or (
            [] if self._stays_frozen else catalogue.weights
        )
        if inner := [value for value in chosen if value not in catalogue.stored and not value.is_graph_input()]:
            raise UsageError(
                f"wrt= names '{inner[0].name}', which is no weight or input. Make it an input with input=."
            )
        frozen = catalogue.select_all("--freeze", options["freeze"], usual)
        weights = [value for value in chosen if value in catalogue.stored and value not in frozen]
        if merged := list_names(name for name in program.edited.doubtful if name in map(name_of, weights)):
            raise UsageError(
                f"the exporter may have merged equal weights into {merged}: several layers read each. "
                "Give untie='@weights' to train them apart, or tie='@weights' to keep them shared."
            )
        model.graph.outputs[:] = catalogue.select_all("--of", options["of"], catalogue.outputs) or _results(
            model, catalogue
        )
        for value in (*required_inputs(model.graph), *model.graph.outputs):
            if facts_of(value).kind is not Kind.TENSOR or facts_of(value).dtype.numpy().kind not in "biuf":
                raise UsageError(
                    f"'{value.name}' is no tensor of NumPy's numbers. Choose others with of=, input= or dtype=."
                )
            if not value.is_graph_input():
                declare(value, with_names=True, rank_hint=value.shape)
        running = (behind(x) for node in standard(model.graph, BATCH_NORM) for x in node.inputs[3:] if x)
        statistics = [x for x in dict.fromkeys(running) if stored_tensor(x) and x not in weights]
        return program, weights, statistics

    def _variant(self, setting: Setting) -> Variant:
        program, weights, statistics = self._prepared(setting)
        model, mode, interface = program.model, program.mode, program.interface
        floats = tuple(dict.fromkeys(name_of(y) for y in model.graph.outputs if facts_of(y).is_float))
        mode.set_randomness()
        mode.set_batch_norm(
            {
                x
                for node in standard(model.graph, BATCH_NORM)
                for x in filter(None, node.inputs[1:3])
                if (
                    node.attributes.get_int("training_mode")
                    if setting.norms is None
                    else behind(x).name in setting.norms
                )
            }
        )
        interface.feed_stored([*weights, *statistics], Role.WEIGHT)
        with Builder(model, model.graph).working_for("statistics", "mode"):
            following = {
                own.name: name_of(interface.add_output(f"{own.name}_next", new, Role.NEXT))
                for own, new in mode.statistics.items()
            }
        state.inherit(model, None)
        refresh_facts(model)
        options = {name: self._options.get(name) for name in _FOR_EACH_DERIVATIVE}
        return Variant(
            Differentiable(model, floats, options, Runtime(threads=self._options["threads"])),
            {name_of(value): facts_of(value).dtype.numpy() for value in model.graph.inputs},
            tuple(port.name for port in interface.inputs if port.role is Role.OPTIMIZER),
            following,
        )


def _results(model: ir.Model, catalogue: Catalogue) -> list[ir.Value]:
    """scikit-learn's maps of probabilities become a tensor, and labels that are strings are left out."""
    unzipped = (catalogue.select(name_of(value), "--of")[0] for value in model.graph.outputs)
    return [value for value in unzipped if facts_of(value).dtype != ir.DataType.STRING]


def _array(value: ir.Value) -> Array:
    return np.array(read(tensor_of(value)))
