"""onnxruntime's mixtures of experts, with float or quantized weights."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    arange,
    as_matrix,
    count,
    dim,
    flat,
    flip,
    reshape,
    reshape_like,
    transpose,
    zeros_like,
)
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import END, Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, require_off, understand
from onnx_autodiff.prepare.expand.packed import interleave, unpack
from onnx_autodiff.prepare.expand.registry import expansion

Layer = Callable[[Tensor, Tensor], Tensor]  # Of some rows, and the number of an expert

_REFUSED = ("use_sparse_mixer", "swiglu_limit_after_activation")
_ATTRIBUTES = (
    *("k", "normalize_routing_weights", "activation_type", "activation_alpha", "activation_beta", "swiglu_fusion"),
    *("swiglu_limit", *_REFUSED),
)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": op.Relu,
    "gelu": lambda x: op.Gelu(x, approximate="tanh"),
    "silu": lambda x: x * op.Sigmoid(x),
    "identity": lambda x: x,
}


@expansion(f"{MICROSOFT}.MoE")
def mixture_of_experts(n: Call) -> Tensor:
    understand(n, *_ATTRIBUTES, needs=(0, 1, 2, 4), takes=(3, 5))

    def layer(index: int) -> Layer:
        return lambda x, expert: _linear(x, op.Gather(n.optional(index), expert), n.optional(index + 1), expert)

    return _mixture(n, layer(2), layer(4))


@expansion(f"{MICROSOFT}.QMoE")
def quantized_mixture_of_experts(n: Call) -> Tensor:
    settings = ("expert_weight_bits", "block_size", "quant_type", "weights_prepacked", "accuracy_level")
    understand(n, *_ATTRIBUTES, *settings, needs=(0, 1, 2, 3, 5, 6), takes=(4, 7), may_be_zero=["block_size"])
    bits = n.int("expert_weight_bits", 4)
    if n.string("quant_type", "int") != "int" or bits not in (2, 4, 8):
        raise Unsupported("its quant_type or expert_weight_bits is not supported: only integers of 2, 4 or 8 bits are")
    # By default each provider assumes its own layout. CUDA's is another than the CPU's, and takes no float32.
    layout = n.int("weights_prepacked", -1)
    if layout == 1 or (layout and n.inputs[0].dtype != ir.DataType.FLOAT):
        raise Unsupported(
            "its weights may be laid out for CUDA. Build the model in float32 for the CPU, or with weights_prepacked 0"
        )
    if not n.int("normalize_routing_weights", 0):
        raise Unsupported("its normalize_routing_weights is 0, which onnxruntime follows on a GPU and not on the CPU")

    def layer(index: int) -> Layer:
        def apply(x: Tensor, expert: Tensor) -> Tensor:
            packed, scales = (op.Gather(n.optional(at), expert).cast(x.dtype) for at in (index, index + 1))
            levels = interleave(unpack(packed, bits))
            rows, blocks, columns = dim(scales, 0), count(scales, 1), dim(x, 1)
            block = op.Min(arange(columns) // (n.int("block_size", 0) or columns), blocks - 1)
            weight = (reshape(levels, rows, columns) - 2 ** (bits - 1)) * op.Gather(
                reshape(scales, rows, blocks), block, axis=1
            )
            return _linear(x, weight, n.optional(index + 2), expert)

        return apply

    return _mixture(n, layer(2), layer(5))


def _linear(x: Tensor, weight: Tensor, biases: Tensor | None, expert: Tensor) -> Tensor:
    """The kernel reads each matrix as [outputs, inputs], whatever shape it is stored in."""
    y = x @ transpose(reshape(weight, count(weight) // dim(x, 1), dim(x, 1)), [1, 0])
    return y if biases is None else y + op.Gather(biases, expert)


def _mixture(n: Call, first: Layer, second: Layer) -> Tensor:
    """Each expert computes only the tokens that chose it."""
    require_off(n, *_REFUSED)
    x, logits, k = as_matrix(n.inputs[0]), as_matrix(n.inputs[1]), n.int("k", 1)
    experts = dim(logits, 1)
    best, places = op.TopK.outputs(2, flip(logits, 1), [k], axis=1)  # Of equal experts, the kernel takes the last.
    choices = flat(experts - 1 - places)
    if n.int("normalize_routing_weights", 0):
        shares = op.Softmax(best)
    else:
        shares = op.GatherElements(flip(op.Softmax(logits), 1), places, axis=1)

    def add_expert(expert: Tensor, totals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        routes = transpose(op.NonZero(choices == expert), [1, 0])
        tokens = op.Div(routes, k)
        y = second(_activated(n, first(op.GatherND(x, tokens), expert)), expert) * op.Gather(flat(shares), routes)
        return [totals[0] + op.ScatterND(zeros_like(x), tokens, y)], []

    (total,), _ = loop(experts, [zeros_like(x)], add_expert)
    return reshape_like(total, n.inputs[0])


def _activated(n: Call, x: Tensor) -> Tensor:
    if (kind := n.string("activation_type", "relu")) in _ACTIVATIONS:
        return _ACTIVATIONS[kind](x)
    if kind != "swiglu" or n.int("swiglu_fusion", 0) != 1:
        raise Unsupported(f"its activation_type {kind} is not supported with swiglu_fusion {n.int('swiglu_fusion', 0)}")
    gate, value = (op.Slice(x, [start], [END], [1], [2]) for start in (0, 1))
    if math.isfinite(limit := n.float("swiglu_limit", math.inf)):
        gate, value = op.Min(gate, limit), op.Clip(value, -limit, limit)
    return gate * op.Sigmoid(gate * n.float("activation_alpha", 1.0)) * (value + n.float("activation_beta", 0.0))
