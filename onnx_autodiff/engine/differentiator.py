"""Sweeping and stitching, recursively over every graph that a node runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.activity import Activity
from onnx_autodiff.engine.backward import Backward, create_backward
from onnx_autodiff.engine.diagnosis import refused
from onnx_autodiff.engine.hazards import Hazards
from onnx_autodiff.engine.host import Host
from onnx_autodiff.engine.stitch import CannotSave, default_choice, stitch
from onnx_autodiff.engine.sweep import Contributions, Pass, Sweep
from onnx_autodiff.errors import NotDifferentiableError
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.options.strategy import Strategy
from onnx_autodiff.rules.registry import Grads

CALL = "a call"  # Stands for every function in the table below.

# For each kind of node that runs a graph: how to call the backward graphs of what it runs.
WIRINGS: dict[str, Callable[[Differentiator, ir.Node, Grads], Contributions]] = {}


@dataclass
class Choices:
    """What became of the values that one backward graph reads."""

    backward: Backward
    saved: list[ir.Value] = field(default_factory=list)
    recomputed: list[ir.Value] = field(default_factory=list)


class Differentiator:
    """With `sparse_seeds`, the zeros of a seed discard their paths, as those of a Jacobian's unit vectors must."""

    def __init__(
        self, activity: Activity, strategy: Strategy, stage: str = "grad", *, sparse_seeds: bool = False
    ) -> None:
        self.model, self.activity, self.strategy = activity.model, activity, strategy
        self.sweep = Sweep(activity, self._wire, stage, Hazards(activity, sparse_seeds=sparse_seeds))
        self._sparse_seeds = sparse_seeds
        self.choices: dict[ir.Graph, Choices] = {}
        self.backward_functions: dict[Hashable, tuple[Backward, ir.Function]] = {}

    @functools.cached_property
    def rules_for_tangents(self) -> Sweep:
        """Forward mode applies the same rules, and meets the hazards from their other side."""
        hazards = Hazards(self.activity, is_forward=True, sparse_seeds=self._sparse_seeds)
        return Sweep(self.activity, self._wire, "tangent", hazards)

    def stitched_backward(
        self,
        host: Host,
        provided: Sequence[ir.Value],
        wanted: Sequence[ir.Value],
        or_zeros: Collection[ir.Value] = (),
        sweep: Pass | None = None,
    ) -> Backward:
        """With a forward `sweep`, the result is the graph of the tangents, which is stitched in the same way."""
        backward = create_backward(
            sweep or self.sweep, host.graph, provided, wanted, is_costly=host.is_costly, or_zeros=or_zeros
        )
        result = stitch(backward, self.strategy, host, default_choice(backward, self.strategy, host))
        choices = self.choices.setdefault(host.graph, Choices(result.backward))
        choices.saved += result.saved
        choices.recomputed += result.recomputed
        return result.backward

    def _wire(self, node: ir.Node, incoming: Grads) -> Contributions:
        wiring = WIRINGS[CALL if node.op_identifier() in self.model.functions else operator_name(node)]
        with self.saving_for(node):
            return list(wiring(self, node, incoming))

    @contextlib.contextmanager
    def saving_for(self, node: ir.Node) -> Iterator[None]:
        """Blame `node` for a value inside it that cannot be saved."""
        try:
            yield
        except CannotSave as error:
            remedy = f"Use --stitch {Strategy.SAFE_ADD_FWD_OUTPUTS}, which recomputes what it cannot save"
            raise NotDifferentiableError([refused(node, self.model, str(error), remedy)]) from error


def gradients_by(wrt: Iterable[ir.Value], seeds: Sequence[tuple[ir.Value, Tensor]]) -> dict[ir.Value, Tensor]:
    """A backward pass through the graph that is being built. What it passes must be known to have rules."""
    builder = current_builder()
    activity = Activity(builder.model, builder.graph, wrt, [y for y, _ in seeds])
    return Differentiator(activity, Strategy.SAFE_ADD_FWD_OUTPUTS).sweep(builder.graph, seeds)
