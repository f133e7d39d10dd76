"""Low-rank adapters. They are written in operators that every opset has, since `export` may keep them in the source."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.patch import Patch
from onnx_autodiff.edits.stored_weights import GIVE_THE_SOURCE, Homes, prepare_with_homes, store
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.attributes import permutation
from onnx_autodiff.graph.edit import graph_of, interpose
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.scopes import input_of, made_by, name_of, only_reader, operator_name, producer_of, value_names
from onnx_autodiff.graph.state import ALPHA, DOWN, UP
from onnx_autodiff.graph.tensors import Array, read, stored_tensor, tensor_of
from onnx_autodiff.graph.traits import DEQUANTIZERS, SHAPE_READERS

_MOST_LOST = 0.01  # Of the change that an adapter makes
_PACKED = ("com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4")
_WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "pads", "strides")


@dataclass(frozen=True)
class Site:
    """A node that multiplies by a weight, at input `index`. `is_flipped`: the weight is stored as [inputs, outputs].

    A product of integers has `ends`: the node that quantizes its input, and the one that rescales its result.
    """

    node: ir.Node
    index: int
    is_flipped: bool
    dtype: ir.DataType
    ends: tuple[ir.Node, ir.Node] | None = None

    @property
    def operand(self) -> ir.Value:
        """The floats that the weight multiplies."""
        return input_of(self.ends[0] if self.ends else self.node, 1 - self.index)

    @property
    def result(self) -> ir.Value:
        return (self.ends[1] if self.ends else self.node).outputs[0]


@dataclass(frozen=True)
class Base:
    """A weight that can take an adapter. `shape` is [outputs, inputs, *kernel], as its first site reads it."""

    weight: ir.Value
    shape: tuple[int, ...]
    sites: Sequence[Site]
    is_mergeable: bool


@dataclass(frozen=True)
class Adapters:
    """A fresh adapter on each of these weights. `ranks` has those whose rank is not the usual one."""

    weights: Sequence[str]
    rank: int
    alpha: float
    ranks: Mapping[str, int] = field(default_factory=dict)
    dropout: float | None = None

    def apply(self, source: ir.Model, homes: Homes | None = None) -> list[str]:
        """Returns the names of the new weights."""
        homes = homes or prepare_with_homes(source)[1]
        if ALPHA in homes:
            raise UsageError(f"the model already stores '{ALPHA}'. Give the source, not a model derived with --lora.")
        bases, branches = bases_of(self.weights, source, homes), Branches(source, self.alpha, dropout=self.dropout)
        factors = (
            branches.add(base, fresh_adapter(name, base, self.ranks.get(name, self.rank)))
            for name, base in bases.items()
        )
        return [name_of(factor) for pair in factors for factor in pair]


def bases_of(weights: Sequence[str], source: ir.Model, homes: Homes) -> dict[str, Base]:
    bases = bases_in(source, {name: homes[name] for name in weights if name in homes})
    if lacking := list_names(name for name in weights if name not in bases):
        raise UsageError(f"there is an adapter for {lacking}, which the model cannot take. {GIVE_THE_SOURCE}.")
    return bases


def bases_in(source: ir.Model, homes: Homes) -> dict[str, Base]:
    # A function's own weights cannot see an adapter that the main graph stores.
    private = {function.graph for function in source.functions.values()}
    values = {name: home for name, home in homes.items() if isinstance(home, ir.Value) and home.graph not in private}
    return {name: base for name, home in values.items() if (base := _base_of(home))}


def _base_of(weight: ir.Value) -> Base | None:
    tensor = tensor_of(weight)
    uses = list(_uses(weight, tensor))
    if not (sites := [site for site in uses if site is not None]):
        return None
    shape = tuple(tensor.shape.numpy())
    if operator_name(sites[0].node) in _PACKED:
        shape = tuple(sites[0].node.attributes[size].as_int() for size in "NK")
    # Merging would also change what else reads the weight, such as an embedding that is tied to the output layer.
    is_mergeable = tensor.dtype == sites[0].dtype and len(sites) == len(uses)
    return Base(weight, shape[::-1] if sites[0].is_flipped else shape, sites, is_mergeable)


def fresh_adapter(name: str, base: Base, rank: int) -> dict[str, Array]:
    """As the paper starts it: the product is zero."""
    outputs, *inputs = base.shape
    bound = 1 / math.sqrt(max(math.prod(inputs), 1))
    down = np.random.default_rng(zlib.crc32(name.encode())).uniform(-bound, bound, (rank, *inputs))
    return {name + DOWN: down, name + UP: np.zeros((outputs, rank, *[1] * (len(inputs) - 1)))}


def merged(base: Base, down: Array, up: Array, alpha: float) -> Array | None:
    """None if the sum would not compute what was trained, as where half precision rounds the change away."""
    tensor = tensor_of(base.weight)
    if not base.is_mergeable:
        return None
    change = np.tensordot(up.reshape(up.shape[:2]), down, 1) * (alpha / len(down))
    total: Array = read(tensor) + (change.T if base.sites[0].is_flipped else change)
    if tensor.dtype.itemsize > 2:
        return total
    with np.errstate(over="ignore"):
        lost = total.astype(tensor.dtype.numpy()).astype(total.dtype) - total
    return total if np.linalg.norm(lost) <= _MOST_LOST * np.linalg.norm(change) else None


class Branches:
    """Adds adapters to a source, each as a branch beside the nodes that read its weight."""

    def __init__(self, source: ir.Model, alpha: float, alpha_name: str = ALPHA, dropout: float | None = None) -> None:
        self._source, self._dropout = source, dropout
        self._names = value_names(source.graph)
        self._alpha = self._store(alpha_name, np.array(alpha, np.float32))

    def add(self, base: Base, adapter: Mapping[str, Array]) -> list[ir.Value]:
        """Returns the two stored factors."""
        dtype, rank = base.sites[0].dtype, len(next(iter(adapter.values())))
        down, up = (self._store(name, array.astype(dtype.numpy())) for name, array in adapter.items())
        for site in base.sites:
            self._branch(site, down, up, rank, is_like_first=site.is_flipped == base.sites[0].is_flipped)
        return [down, up]

    def _branch(self, site: Site, down: ir.Value, up: ir.Value, rank: int, *, is_like_first: bool) -> None:
        node, emit = site.node, Patch(self._names, f"{origin_of(site.node)}/lora")
        factor = emit.constant(node.attributes.get_float("alpha", 1) / rank, np.float32)
        scale = emit("Cast", emit("Mul", self._alpha, factor), to=int(site.dtype))
        x, y, last = site.operand, site.result, producer_of(site.result)
        x = emit.dropout(x, self._dropout, self._source.opset_imports[""]) if self._dropout else x
        if node.op_type in ("Conv", "ConvInteger"):
            windows = {name: node.attributes[name] for name in _WINDOW_ATTRIBUTES if name in node.attributes}
            change = emit("Conv", emit("Mul", emit("Conv", x, down, **windows), scale), up)
        else:
            if node.op_type == "Gemm" and node.attributes.get_int("transA" if site.index else "transB", 0) != 0:
                x = emit("Transpose", x, perm=[1, 0])
            first, second = (down, up) if is_like_first else (up, down)
            if is_like_first == bool(site.index):
                first, second = (emit("Transpose", matrix, perm=[1, 0]) for matrix in (first, second))
            order = 1 if site.index else -1
            narrow = emit("Mul", emit("MatMul", *(x, first)[::order]), scale)
            change = emit("MatMul", *(narrow, second)[::order])
        total = interpose(y, ir.Value(name=self._names.claim(f"{y.name}/base")), "Add", change)
        total.name = f"{emit.prefix}/Add"
        for new in (*emit.nodes, total):
            new.metadata_props.update(node.metadata_props)  # The branch belongs to the same PyTorch module.
        graph_of(last).insert_after(last, emit.nodes)

    def _store(self, name: str, array: Array) -> ir.Value:
        return store(self._source, self._names.claim(name), ir.tensor(array))


def _uses(weight: ir.Value, tensor: ir.TensorProtocol) -> Iterator[Site | None]:
    """None stands for a use that cannot take an adapter."""
    forms, rank = [(weight, tensor.dtype, False)], tensor.shape.rank()
    for value, dtype, is_transposed in forms:  # It grows as the weight is cast, transposed or dequantized.
        if value.is_graph_output():
            yield None
        for node, index in value.uses():
            operator, result, attributes = operator_name(node), node.outputs[0], node.attributes
            is_whole = attributes.get_int("group", 1) == 1
            if operator in ("Identity", "Cast") and dtype.is_floating_point():
                forms.append((result, ir.DataType(attributes.get_int("to", dtype)), is_transposed))
            elif operator == "Transpose" and rank == 2 and permutation(node, 2) == [1, 0]:
                forms.append((result, dtype, not is_transposed))
            elif operator == "QuantizeLinear" and index == 0:
                yield None  # Merged, the change would be rounded too.
                forms.append((result, ir.DataType.INT8, is_transposed))
            elif operator in DEQUANTIZERS and index == 0 and (real := _scale_type(node, 1)):
                forms.append((result, real, is_transposed))
            elif operator in _PACKED and index == 1 and (real := _scale_type(node, 2)):
                yield Site(node, index, False, real)
            elif operator == "com.microsoft.DynamicQuantizeMatMul" and index == 1 and rank == 2:
                yield Site(node, index, not is_transposed, ir.DataType.FLOAT)
            elif operator == "MatMulInteger" and index == 1 and rank == 2 and (ends := _float_ends(node)):
                yield Site(node, index, not is_transposed, ir.DataType.FLOAT, ends)
            elif operator == "ConvInteger" and index == 1 and is_whole and (ends := _float_ends(node)):
                yield Site(node, index, False, ir.DataType.FLOAT, ends)
            elif operator in ("MatMul", "Gemm") and index < 2 and rank == 2 and dtype.is_floating_point():
                is_read_transposed = is_transposed != bool(attributes.get_int("transB" if index else "transA", 0))
                yield Site(node, index, is_read_transposed != bool(index), dtype)
            elif operator == "Conv" and index == 1 and is_whole:
                yield Site(node, index, False, dtype)
            elif operator not in SHAPE_READERS:
                yield None


def _scale_type(node: ir.Node, index: int) -> ir.DataType | None:
    scale = node.inputs[index]
    tensor = None if scale is None else stored_tensor(scale)
    return None if tensor is None else ir.DataType(node.attributes.get_int("output_dtype", 0) or tensor.dtype)


def _float_ends(product: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    """Dynamic quantization writes DynamicQuantizeLinear, the product, a Cast, and a Mul by both scales."""
    if (quantizer := made_by(product.inputs[0], "DynamicQuantizeLinear")) is None:
        return None
    cast = only_reader(product.outputs[0], "Cast")
    if cast is None or cast.attributes.get_int("to") != ir.DataType.FLOAT:
        return None
    if (rescaling := only_reader(cast.outputs[0], "Mul")) is None:
        return None
    scales = (node for node in quantizer.outputs[1].consumers() if operator_name(node) == "Mul")
    return (quantizer, rescaling) if any(node.outputs[0] in rescaling.inputs for node in scales) else None
