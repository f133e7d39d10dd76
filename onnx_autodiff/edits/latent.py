"""Training 8-bit weights: each becomes a float that the model rounds, and `export` stores the rounded levels again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.patch import Patch
from onnx_autodiff.edits.stored_weights import store
from onnx_autodiff.graph.edit import forget_numbers, redirect
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.scopes import final_uses, made_by, operator_name, value_names, values_by_name
from onnx_autodiff.graph.tensors import Array, read, stored_tensor, tensor_of
from onnx_autodiff.graph.traits import DEQUANTIZERS, REARRANGING
from onnx_autodiff.passes.dce import erase_if_unused

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_REACH = 0.49  # How far from its level a weight may start
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and are the same in every release of NumPy.
# By operator: the inputs that hold the weight and its scale
_SCALES = {
    **dict.fromkeys(DEQUANTIZERS, (0, 1)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "com.microsoft.QGemm"), (3, 4)),
    "com.microsoft.DynamicQuantizeMatMul": (1, 2),
    "com.microsoft.MatMulIntegerToFloat": (1, 3),
}


@dataclass(frozen=True)
class Grid:
    """How a float becomes a level. `unit` and `zero` only make the floats about as large as the real weights."""

    unit: np.float32
    zero: Array
    low: np.float32
    high: np.float32

    def levels(self, floats: Array) -> Array:
        steps = np.rint(np.clip(floats, self.low, self.high) / self.unit)
        return np.asarray(steps + self.zero, self.zero.dtype)


@dataclass(frozen=True)
class Latent:
    """Each of these weights keeps its name, and holds floats."""

    weights: Sequence[str]

    @classmethod
    def shown_by(cls, state: Mapping[str, Array], source: ir.Model) -> Latent:
        stored = ((name, value) for name, value in values_by_name(source.graph).items() if name in state)
        return cls(
            [name for name, value in stored if scale_of(value, source) and np.asarray(state[name]).dtype.kind == "f"]
        )

    def apply(self, source: ir.Model) -> dict[ir.Value, tuple[ir.Value, Grid]]:
        """Returns the levels that each float weight becomes, for `store_levels`."""
        graph, made = source.graph, {}
        names, values = value_names(graph), values_by_name(graph)
        for name in self.weights:
            levels, (reader, _) = values[name], _readers(values[name], source)[0]
            floats, grid = _spread(read(tensor_of(levels)), np.float32(scale_of(levels, source)))
            forget_numbers(levels)
            if levels.is_graph_input():
                graph.inputs.remove(levels)
            weight, emit = (
                store(source, name, ir.tensor(floats)),
                Patch(names, origin_of(reader).rpartition("/")[0] or name),
            )
            bounded = emit("Max", emit("Min", weight, emit.constant(grid.high)), emit.constant(grid.low))
            rounded = emit("QuantizeLinear", bounded, emit.constant(grid.unit), emit.constant(grid.zero))
            for node in emit.nodes:
                node.metadata_props.update(reader.metadata_props)  # The weight stays in its PyTorch module.
            graph.insert_before(graph[0], emit.nodes)
            redirect(levels, rounded)
            made[weight] = rounded, grid
        return made


def store_levels(source: ir.Model, made: Mapping[ir.Value, tuple[ir.Value, Grid]]) -> None:
    """Undo `Latent.apply`, with the levels that the floats now round to."""
    for weight, (rounded, grid) in made.items():
        name, levels = weight.name or "", grid.levels(read(tensor_of(weight)))
        redirect(rounded, vacancy := ir.Value())
        erase_if_unused([rounded])
        redirect(vacancy, store(source, name, ir.tensor(levels)))


def scale_of(levels: ir.Value, source: ir.Model) -> float | None:
    """The typical step of a stored 8-bit weight. None for any other value, and for levels that are packed."""
    if (tensor := stored_tensor(levels)) is None or tensor.dtype not in _BYTES:
        return None
    for node, index in _readers(levels, source):
        weight, position = _SCALES.get(operator_name(node), (None, 0))
        is_bare = node.op_type in ("MatMulInteger", "ConvInteger") and index == 1
        scale = _rescaling(node) if is_bare else node.inputs[position] if index == weight else None
        if scale is not None and (stored := stored_tensor(scale)) is not None:
            return float(np.median(np.abs(read(stored)))) or None
    return None


def _readers(levels: ir.Value, source: ir.Model) -> list[tuple[ir.Node, int]]:
    return final_uses(levels, source, REARRANGING | {"Gather"})


def _rescaling(product: ir.Node) -> ir.Value | None:
    """Dynamic quantization casts the product, and multiplies it by the input's scale times the weight's."""
    factors = (x for cast in product.successors() for node in cast.successors() for x in node.inputs)
    scales = (x for factor in factors if (both := made_by(factor, "Mul")) for x in both.inputs)
    return next((x for x in scales if x is not None and stored_tensor(x) is not None), None)


def _spread(levels: Array, unit: np.float32) -> tuple[Array, Grid]:
    """From the middle of their steps, no weight would reach another level in a short run. So they start anywhere.

    They stay within the levels that are in use, since a file may keep to seven bits for kernels that would overflow.
    """
    zero = np.asarray(np.median(levels), levels.dtype)
    steps = levels.astype(np.float32) - zero
    offsets = (np.arange(levels.size).reshape(levels.shape) * _GOLDEN % 1 * 2 - 1) * _REACH
    low, high = (np.float32(bound * unit) for bound in (steps.min() - 0.495, steps.max() + 0.495))
    return ((steps + offsets) * unit).astype(np.float32), Grid(unit, zero, low, high)
