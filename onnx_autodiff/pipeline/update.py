"""The stage that makes a training step of the gradients."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_autodiff.edits.stored_weights import fingerprint, structure
from onnx_autodiff.emit.barrier import landmark
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine import cotangents
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import in_order_of_use, name_of
from onnx_autodiff.graph.state import ALPHA
from onnx_autodiff.options.optimizers import hyperparameters
from onnx_autodiff.program import Analysis, Program
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.training.examples import examples_of
from onnx_autodiff.training.step import LossScale, add_update
from onnx_autodiff.training.variables import Variable


def add_marks_of_edits(program: Program, analysis: Analysis) -> None:
    """Put into the state what `export` needs beside the weights to make the same edits."""
    options = program.options
    if not options["optimizer"] and options["weights"] != "inputs":
        return
    if options["lora"]:
        carry = program.variables.of_stored if options["optimizer"] else program.interface.feed_stored
        carry(program.objective.catalogue.select(ALPHA, "--lora"), Role.CONSTANT)
    for mark in program.edited.marks(set(map(name_of, analysis.wrt))):
        program.variables.shared(mark.removeprefix("optimizer."))


class Step:
    """It is made before the backward pass, which starts from `scale`."""

    def __init__(self, program: Program, analysis: Analysis) -> None:
        self._program, source = program, program.for_inference
        assert source is not None and program.as_stored is not None
        self._fingerprint, self._structure = fingerprint(program.as_stored), structure(source)
        self._examples = examples_of(source, program.objective.terms, program.options)
        order = in_order_of_use(program.model.graph, analysis.wrt)
        weights = program.variables.of_stored(analysis.wrt, Role.WEIGHT)
        self._weights, self._undecayed = {v: weights[v] for v in order}, {weights[v] for v in analysis.undecayed}
        self._rate_scales = {weights[value]: factor for value, factor in analysis.rate_scales.items()}
        is_half = any(facts_of(value).dtype == ir.DataType.FLOAT16 for value in analysis.activity.passing())
        self.scale = LossScale(program.variables) if is_half else None
        self._gradients: dict[Variable, Tensor] = {}
        self._statistics: dict[Variable, Tensor] = {}

    def add_update(self, totals: Mapping[ir.Value, Tensor]) -> None:
        program = self._program
        for value, weight in self._weights.items():
            current_builder().work_for(weight.name, "grad")
            g = cotangents.or_zeros(totals, value).cast(weight.start.dtype)
            self._gradients[weight] = _landmark(g if self.scale is None else self.scale.remove_from(g), weight, "grad")
        self._statistics = {s: _landmark(new, s, "observed") for s, new in program.mode.statistics.items()}
        add_update(
            program.interface,
            program.variables,
            self._gradients,
            self._statistics,
            options=program.options,
            undecayed=self._undecayed,
            rate_scales=self._rate_scales,
            scale=self.scale,
        )

    def record(self) -> manifest.Step:
        """Only a finished model has its final names."""
        gradients, statistics = (
            {variable.name: name_of(x.value) for variable, x in landmarks.items()}
            for landmarks in (self._gradients, self._statistics)
        )
        program, loss = self._program, self._program.objective.loss
        assert loss is not None
        losses = list(map(name_of, loss.values)) if len(loss.values) > 1 else []
        settings, fills = hyperparameters(program.options), program.interface.fills
        return manifest.Step(
            self._fingerprint,
            settings,
            fills,
            gradients,
            statistics,
            losses,
            self._structure,
            self._examples,
            program.mode.has_noise,
            program.mode.word.name,
        )


def _landmark(x: Tensor, variable: Variable, suffix: str) -> Tensor:
    return landmark(x, f"{variable.name}_{suffix}", variable.start.facts.without_content())
