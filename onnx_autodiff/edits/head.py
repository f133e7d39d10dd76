"""A fresh linear layer at the end of a source, in place of its last one or on a pooled value."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.outline import LOGITS, Outline
from onnx_autodiff.edits.patch import Patch
from onnx_autodiff.edits.stored_weights import GIVE_THE_SOURCE, store
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.names import OTHER_MASK, TOKEN_MASK, Namespace
from onnx_autodiff.graph.scopes import defined_in, is_used, name_of
from onnx_autodiff.graph.state import HEAD, HEAD_WEIGHTS
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.prepare.class_axis import class_axis_of

FEATURES = "new_head/features"
_OPSET_IF_NONE = 11
_STARTING_SHARE = 0.1  # Of PyTorch's starting weights, so that the first gradients do not scramble the features


@dataclass(frozen=True)
class Head:
    """A layer of that many `outputs` on `value`, whose positions `pooling` makes one vector of."""

    value: str
    pooling: str
    outputs: int

    @property
    def mark(self) -> str:
        return f"{HEAD}{self.outputs}.{self.pooling}.{self.value}"

    @classmethod
    def shown_by(cls, state: Iterable[str]) -> Head | None:
        marks = (re.fullmatch(rf"{re.escape(HEAD)}(\d+)\.(mean|first|none)\.(.+)", name, re.DOTALL) for name in state)
        return next((cls(mark[3], mark[2], int(mark[1])) for mark in marks if mark), None)

    @classmethod
    def chosen(cls, outline: Outline, outputs: int, selector: str | None, pooling: str | None) -> Head:
        old = None if selector else outline.last_layer
        if not (selector or old) and outline.gives_scores:
            raise UsageError(
                f"'{outline.output.name}' holds scores, and the layer that makes them was not found. Name the value "
                "that the new head should read with --head-from. `inspect` lists the values."
            )
        value = _selected(outline, selector) if selector else old.operand if old else outline.output
        features = _Features.of(outline, value)
        if features.rank == 2 or (pooling is None and old and outline.facts(outline.output).rank == features.rank):
            pooling = "none"
        return cls(name_of(value), pooling or pooling_for(outline), outputs)

    def describe(self, outline: Outline) -> str:
        old, mask = outline.last_layer, _mask(outline) if self.pooling == "mean" else None
        read = {"mean": "the mean of ", "first": "the first position of ", "none": ""}[self.pooling] + f"'{self.value}'"
        read += f" where '{mask.name}' is 1" if mask else ""
        replaced = f", in place of {old.name}" if old and old.operand.name == self.value else ""
        return f"A new head of {self.outputs:,} output{'s' * (self.outputs > 1)} reads {read}{replaced}."

    def apply(self, source: ir.Model, outline: Outline | None = None) -> list[str]:
        """The head's result becomes the only output. Returns the names of its weights."""
        outline, graph = outline or Outline(source), source.graph
        if (x := outline.values.get(self.value)) is None:
            raise UsageError(f"a new head was trained on '{self.value}', which the model lacks. {GIVE_THE_SOURCE}.")
        features, mask = _Features.of(outline, x), _mask(outline) if self.pooling == "mean" else None
        _keep_only(source, x)
        names = Namespace(map(name_of, (*defined_in(graph), *graph)))
        for value in [value for value in defined_in(graph) if value.name in (LOGITS, FEATURES, *HEAD_WEIGHTS)]:
            value.name = names.claim(name_of(value))
        opset = source.opset_imports.setdefault("", _OPSET_IF_NONE)
        emit, positions = Patch(names, "new_head"), features.positions if self.pooling == "none" else []
        pooled = emit("Identity", _pooled(emit, x, features, self.pooling, mask, opset))
        pooled.name = FEATURES

        is_convolution = bool(positions) and features.axis == 1
        shape = (self.outputs, features.width, *[1] * len(positions) * is_convolution)
        start = np.random.default_rng(0).uniform(-1, 1, shape) * _STARTING_SHARE / math.sqrt(features.width)
        weight, bias = (
            store(source, name, ir.tensor(array.astype(features.dtype.numpy())))
            for name, array in zip(HEAD_WEIGHTS, (start, np.zeros(self.outputs)))
        )
        if not positions:
            logits = emit("Gemm", pooled, weight, bias, transB=1)
        elif is_convolution:
            logits = emit("Conv", pooled, weight, bias)
        else:
            logits = emit("Add", emit("MatMul", pooled, emit("Transpose", weight, perm=[1, 0])), bias)
        sizes = [features.sizes[axis] for axis in (0, *positions)]
        sizes.insert(1 if is_convolution else len(sizes), self.outputs)
        logits.name, logits.type, logits.shape = LOGITS, ir.TensorType(features.dtype), ir.Shape(sizes)
        graph.extend(emit.nodes)
        graph.outputs[:] = [logits]
        return [name_of(weight), name_of(bias)]


def pooling_for(outline: Outline) -> str:
    return "first" if outline.has_class_token() else "mean"


@dataclass(frozen=True)
class _Features:
    """`sizes` are as a file would declare them, and the features lie along `axis`."""

    sizes: list[int | str | None]
    axis: int
    width: int
    dtype: ir.DataType

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def positions(self) -> list[int]:
        return [axis for axis in range(1, self.rank) if axis != self.axis]

    @classmethod
    def of(cls, outline: Outline, value: ir.Value) -> _Features:
        facts, remedy = outline.facts(value), "Name another value with --head-from"
        reader = next((layer for layer in outline.layers.values() if layer.operand is value and layer.shape), None)
        declared = value.shape if value.is_graph_output() else None
        rank = facts.rank or (declared.rank() if declared else 2 if reader and reader.node.op_type == "Gemm" else 0)
        if rank < 2:
            raise UsageError(f"'{value.name}' is not known to hold a vector for each example. {remedy}.")
        sizes = [size if isinstance(size, int) else size.name for size in facts.shape or ()] or [None] * rank
        found = class_axis_of(outline.twins[name_of(value)], outline.prepared).chosen(rank)
        axis = 1 if (len(reader.shape) > 2 if reader else found == 1 or (found is None and rank > 3)) else rank - 1
        widths = (reader and reader.shape[1], sizes[axis], declared and declared[axis])
        if (width := next((size for size in widths if isinstance(size, int) and size > 0), None)) is None:
            raise UsageError(f"the file does not show how many features '{value.name}' has. {remedy}.")
        first = outline.facts(outline.inputs[0]).shape
        if first and facts.shape and not isinstance(first[0], int) and first[0] in facts.shape[1:]:
            raise UsageError(f"'{value.name}' does not have the examples on its first axis. {remedy}.")
        batch = outline.inputs[0].shape
        sizes[0] = sizes[0] or (batch[0].value if batch and isinstance(batch[0], ir.SymbolicDim) else None)
        return cls(sizes, axis, width, facts.dtype)


def _selected(outline: Outline, selector: str) -> ir.Value:
    """A module stands for its last value."""
    twins = outline.catalogue.select_floats("--head-from", [selector])
    values = [value for twin in twins if (value := outline.values.get(name_of(twin))) in outline.varying and value]
    if not values:
        raise UsageError(
            f"--head-from '{selector}' is no value that the main graph computes from its inputs. Name one."
        )
    return values[-1]


def _mask(outline: Outline) -> ir.Value | None:
    matrices = [value for value in outline.inputs if outline.facts(value).rank == 2]
    masks = [value for value in matrices if TOKEN_MASK.fullmatch(name_of(value))]
    doubtful = masks[1:] if masks else [value for value in matrices if OTHER_MASK.fullmatch(name_of(value))]
    if doubtful:
        raise UsageError(
            f"'{doubtful[0].name}' may mark padding, which a mean must leave out. Give --head-pooling first, "
            "or name a value that the model has pooled with --head-from."
        )
    return masks[0] if masks else None


def _keep_only(source: ir.Model, value: ir.Value) -> None:
    graph = source.graph
    graph.outputs[:] = [value]
    erase_dead_code(source)
    graph.inputs[:] = [x for x in graph.inputs if is_used(x) or not x.is_initializer()]
    erase_dead_code(source)


def _pooled(emit: Patch, x: ir.Value, features: _Features, pooling: str, mask: ir.Value | None, opset: int) -> ir.Value:
    if pooling == "none" or not features.positions:
        return x
    if pooling == "first":
        for axis in reversed(features.positions):
            x = emit("Gather", x, emit.constant(0, np.int64), axis=axis)
        return x
    if mask is None or (features.rank, features.axis) != (3, 2):
        return emit.reduce("ReduceMean", x, features.positions, opset, keepdims=0)
    real = emit("Cast", mask, to=int(features.dtype))
    count = emit(
        "Max", emit.reduce("ReduceSum", real, [1], opset, keepdims=1), emit.constant(1, features.dtype.numpy())
    )
    shares = emit("Reshape", emit("Div", real, count), emit.constant([0, 1, -1], np.int64))
    return emit("Flatten", emit("MatMul", shares, x), axis=1)
