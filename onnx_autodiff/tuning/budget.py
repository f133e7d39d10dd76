"""Choosing the weights to train: the last ones, as far back as a CPU can afford."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.edits.latent import scale_of
from onnx_autodiff.edits.outline import Outline
from onnx_autodiff.graph.load import working_copy
from onnx_autodiff.graph.scopes import final_uses, name_of
from onnx_autodiff.graph.state import HEAD_WEIGHTS
from onnx_autodiff.graph.tensors import Array, tensor_of
from onnx_autodiff.graph.traits import DEQUANTIZERS, REARRANGING
from onnx_autodiff.prepare.sizes import fix_sizes
from onnx_autodiff.shapes.facts import facts_of

_MOST_PRODUCTS = 10**9  # For one example, in the forward pass through what trains
_SMALL = 10**6  # Parameters
_SLIVER = 1 / 15
_PATCHES_IF_UNKNOWN = 200


@dataclass(frozen=True)
class Weight:
    """`cost` counts its multiplications for one example."""

    name: str
    size: int
    cost: float
    is_quantized: bool
    is_trainable: bool


@dataclass(frozen=True)
class Weights:
    """In the order of their use, and without those of a new head."""

    all: list[Weight]

    @classmethod
    def of(cls, model: ir.Model, sample: Mapping[str, Array], examples: float) -> Weights:
        """`sample` holds that many typical examples."""
        copy = working_copy(model)
        own = set(map(name_of, copy.graph.inputs))
        fix_sizes(
            copy.graph, (), [f"{name}:{','.join(map(str, x.shape))}" for name, x in sample.items() if name in own]
        )
        outline, first = Outline(copy), next(iter(sample.values()))
        guess = len(first) * (
            _PATCHES_IF_UNKNOWN if first.ndim == 4 else first.shape[1] if first.dtype.kind == "i" else 1
        )
        catalogue, found = outline.catalogue, []
        order = {node: index for index, node in enumerate(outline.prepared.graph)}
        for value in (*catalogue.weights, *catalogue.quantized):
            readers = [node for node, _ in final_uses(value, outline.prepared, REARRANGING | DEQUANTIZERS)]
            if readers and value.name not in HEAD_WEIGHTS:
                reader, size = min(readers, key=lambda node: order.get(node, 0)), tensor_of(value).size
                is_matrix = (facts_of(value).rank or 0) > 1 and reader.op_type not in ("Gather", "Add", "Mul", "Concat")
                cost = is_matrix * size * (_positions(reader) or guess) / examples
                is_quantized, home = value in catalogue.quantized, outline.values.get(name_of(value))
                is_trainable = not is_quantized or bool(home and scale_of(home, copy))
                weight = Weight(name_of(value), size, cost, is_quantized, is_trainable)
                found.append((order.get(reader, 0), weight))
        return cls([weight for _, weight in sorted(found, key=lambda entry: entry[0])])

    @property
    def is_small(self) -> bool:
        return sum(weight.size for weight in self.all) < _SMALL

    def affordable(self, *, has_device: bool, head_may_do: bool) -> list[Weight]:
        """Not the embeddings before a large model's first layer, of which the data would move only a few rows.

        If the `head_may_do` alone, a mere sliver of the model is not worth its time.
        """
        budget = math.inf if has_device or self.is_small else _MOST_PRODUCTS
        costs = itertools.accumulate(weight.cost for weight in reversed(self.all))
        chosen = self.all[sum(cost > budget for cost in costs) :]
        if head_may_do and sum(weight.cost for weight in chosen) < _SLIVER * sum(weight.cost for weight in self.all):
            return []
        first = next((index for index, weight in enumerate(chosen) if weight.cost), 0)
        return [weight for weight in chosen[0 if self.is_small else first :] if weight.is_trainable]


def _positions(reader: ir.Node) -> int | None:
    """How often it applies its weight."""
    if (shape := facts_of(reader.outputs[0]).static_shape) is None or len(shape) < 2:
        return None
    return math.prod(shape) // max(shape[1 if "Conv" in reader.op_type else -1], 1)
