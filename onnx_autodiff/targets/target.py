"""What a target is. Each one's folder defines it as `TARGET`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnx_autodiff.errors import Blocker, NotDifferentiableError
from onnx_autodiff.graph.edit import graph_of
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.schemas import NEWEST_OPSET
from onnx_autodiff.graph.scopes import places
from onnx_autodiff.primitives.registry import Forms, lower_primitives
from onnx_autodiff.targets.kernels.table import Kernels

Pass = Callable[[ir.Model], None]


@dataclass(frozen=True)
class Only:
    """A pass that has work only where the neutral graph holds one of these operators. Walks add up on large models."""

    run: Pass
    operators: Collection[str]


@dataclass(frozen=True)
class Target:
    """A runtime to write for.

    Attributes:
        title: Its name in a sentence.
        opset: The only one that it takes, if it leaves no choice.
        newest_opset: The last one that it writes unless the user chooses, or the model needs, a later one.
        kernels: The tables of what its runtimes take.
        admit: Readies a source before it is differentiated, or refuses one that the target can never take.
        before: Work on the whole graph that needs the primitives.
        forms: Its own ways to say an operator or a primitive. They are tried before the shared lowerings.
        lower: Visits the nodes and applies the forms, until no primitive is left.
        after: Workarounds, the order of the nodes, and names.
        violations: What a finished model holds beyond the runtime's limits.
        status: What becomes of an operator, and a note, where that is more than its derivative.
        fed: A source's inputs, as the written model takes them.
        backend: The module in backends/ that `verify` runs the result with, in place of onnxruntime.
        provider: The provider of onnxruntime that it is for, which `verify` then recommends.
        is_for_ipus: Whether `verify --device` can run the result.
        caveat: What a user must know of how far the target is proved.
        recomputes_cheap_values: Whether the backward pass does so by default.
        skips_rows: Whether a step may leave out the rows that cannot reach its loss, whose number only a run tells.
        carries_sequences: Whether its Loops can, given an opset that allows it.
        keeps_marks: Whether the written nodes keep their metadata.
    """

    title: str
    opset: int | None = None
    newest_opset: int = NEWEST_OPSET
    kernels: Sequence[Kernels] = ()
    admit: Sequence[Pass] = ()
    before: Sequence[Pass | Only] = ()
    forms: Forms = field(default_factory=dict)
    lower: Callable[[ir.Model, Forms], object] = lower_primitives
    after: Sequence[Pass | Only] = ()
    violations: Callable[[ir.Model], Sequence[Blocker]] | None = None
    status: Callable[[str], tuple[str, str]] | None = None
    fed: Callable[[Mapping[str, Any]], dict[str, Any]] = dict
    backend: str | None = None
    provider: str | None = None
    is_for_ipus: bool = False
    caveat: str | None = None
    recomputes_cheap_values: bool = False
    skips_rows: bool = False
    carries_sequences: bool = True
    keeps_marks: bool = True


class TargetError(NotDifferentiableError):
    """The derivative exists, but not in a form that the target takes."""

    def __init__(self, blockers: Sequence[Blocker], title: str = "this target") -> None:
        super().__init__(blockers)
        self.title = title

    def __str__(self) -> str:
        return "\n  - ".join([f"cannot write this model for {self.title}:", *map(str, self.blockers)])


def blockers_at(reasons: Mapping[ir.Node, str], model: ir.Model, remedy: str) -> list[Blocker]:
    """The nodes that were made for one node of the source go by its name."""
    where = places(model)
    found = (Blocker(origin_of(n), n.op_type, where[graph_of(n)], reason, remedy) for n, reason in reasons.items())
    return list(dict.fromkeys(found))


def target_named(name: str) -> Target:
    """`name` is one of the option's choices."""
    target: Target = importlib.import_module(f"{__package__}.{name}").TARGET
    return target
