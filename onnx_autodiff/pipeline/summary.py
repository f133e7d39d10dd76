"""What a transform did, as plain data for people and for `--json`."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_autodiff.engine.differentiator import Differentiator
from onnx_autodiff.engine.host import inner_name
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.scopes import name_of, places, required_inputs
from onnx_autodiff.program import Analysis, Program
from onnx_autodiff.shapes.dims import Symbolic
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.training.guests import weight_names


@dataclass(frozen=True)
class ValueInfo:
    """A size is a number, a name, or None if unknown. `shape` is None if the rank is unknown."""

    name: str
    type: str
    shape: list[int | str | None] | None
    role: str

    @property
    def elements(self) -> int | None:
        sizes = [size for size in self.shape or () if isinstance(size, int)]
        return math.prod(sizes) if sizes == self.shape else None


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


@dataclass(frozen=True)
class Stitching:
    """What the backward pass of one subgraph or function gets from the forward pass, and what it computes again."""

    graph: str
    saved: list[str]
    recomputed: list[str]


@dataclass(frozen=True)
class Summary:
    wrt: list[ValueInfo]
    of: list[ValueInfo]
    skipped: list[Skipped]
    warnings: list[str]
    notes: list[str]
    inputs: list[ValueInfo] = field(default_factory=list)
    outputs: list[ValueInfo] = field(default_factory=list)
    subgraphs: list[Stitching] = field(default_factory=list)

    def with_interface(self, derived: ir.Model) -> Summary:
        transform = manifest.read(derived)[-1]
        roles = {port.name: port.role.value for port in (*transform.inputs, *transform.outputs)}
        required = required_inputs(derived.graph)
        return replace(
            self,
            inputs=[describe(value, roles.get(name_of(value), "input")) for value in required],
            outputs=[describe(value, roles.get(name_of(value), "output")) for value in derived.graph.outputs],
        )


def stitchings(engine: Differentiator) -> list[Stitching]:
    def names(values: list[ir.Value]) -> list[str]:
        return list(dict.fromkeys(map(inner_name, values)))

    where = places(engine.model) if engine.choices else {}
    made = [(place, engine.choices[graph]) for graph, place in where.items() if graph in engine.choices]
    return [Stitching(place, names(choices.saved), names(choices.recomputed)) for place, choices in made]


def summarise(program: Program, analysis: Analysis) -> Summary:
    objective, terms = program.objective, program.objective.terms

    def role(value: ir.Value) -> str:
        if value in objective.catalogue.stored:
            return "weight"
        return "input" if value.is_graph_input() else "output" if value.is_graph_output() else "inner value"

    of_losses = dict.fromkeys(name for term in terms if term.loss_model for name in weight_names(term.loss_model))
    return Summary(
        wrt=[describe(value, role(value)) for value in analysis.wrt],
        of=[describe(value, role(value)) for value in objective.of],
        skipped=[
            *(Skipped(name_of(value), str(reason)) for value, reason in analysis.skipped.items()),
            *(Skipped(name, "weight of the loss model, which stays fixed") for name in of_losses),
        ],
        warnings=list(analysis.warnings),
        notes=[*program.edited.notes, *dict.fromkeys(note for term in terms for note in term.notes)],
    )


def describe(value: ir.Value, role: str) -> ValueInfo:
    facts = facts_of(value)
    if facts.kind is Kind.OTHER:
        return ValueInfo(name_of(value), "map", None, role)
    element = _element_name(facts.dtype)
    if facts.kind is not Kind.TENSOR:
        return ValueInfo(name_of(value), f"{facts.kind.value} of {element}", None, role)
    shape = None if facts.shape is None else [dim.name if isinstance(dim, Symbolic) else dim for dim in facts.shape]
    return ValueInfo(name_of(value), element, shape, role)


@functools.cache
def _element_name(dtype: ir.DataType) -> str:
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name
