"""onnxruntime's layer norms, fused with the sum or the embeddings before them."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, axes_from, dim, full, plus, widened
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, understand
from onnx_autodiff.prepare.expand.registry import expansion

_EPSILON = 1e-12


@expansion("SimplifiedLayerNormalization")  # onnxruntime keeps this one in the standard domain.
def simplified_layer_normalization(n: Call) -> list[Tensor]:
    understand(n, "axis", "epsilon", "stash_type", needs=(0, 1), outputs=range(2))
    y, inverse = root_mean_square_norm(*n.inputs, axis=n.int("axis", -1), epsilon=n.float("epsilon", 1e-5))
    return [y, inverse.cast(ir.DataType(n.int("stash_type", 1)))]


@expansion(f"{MICROSOFT}.SkipLayerNormalization")
def skip_layer_normalization(n: Call) -> list[Tensor]:
    understand(n, "epsilon", needs=range(3), takes=(3, 4), outputs=range(4))
    total = plus(n.inputs[0] + n.inputs[1], n.optional(4))
    normalized = op.LayerNormalization.outputs(3, total, n.inputs[2], n.optional(3), epsilon=_epsilon(n))
    return [*normalized, total]


@expansion(f"{MICROSOFT}.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(n: Call) -> list[Tensor | None]:
    understand(n, "epsilon", needs=range(3), takes=[3], outputs=(0, 2, 3))
    total = plus(n.inputs[0] + n.inputs[1], n.optional(3))
    y, inverse = root_mean_square_norm(total, n.inputs[2], axis=-1, epsilon=_epsilon(n))
    return [y, None, inverse.cast(ir.DataType.FLOAT), total]


@expansion(f"{MICROSOFT}.EmbedLayerNormalization")
def embed_layer_normalization(n: Call) -> list[Tensor]:
    understand(n, "epsilon", "mask_index_type", needs=(0, 2, 3, 5, 6), takes=range(9), outputs=range(3))
    ids, segment_ids, words, places, segments, gamma, beta, mask, positions = map(n.optional, range(9))
    assert ids is not None
    total = op.Gather(words, ids) + op.Gather(places, arange(dim(ids, 1)) if positions is None else positions)
    if segment_ids is not None and segments is not None:
        total = total + op.Gather(segments, segment_ids)
    if mask is None:
        lengths = full(dim(ids, 0), 0, ir.DataType.INT32)
    else:
        lengths = op.ReduceSum(op.Equal(mask, 1).cast(ir.DataType.INT32), [1], keepdims=0)
    return [op.LayerNormalization(total, gamma, beta, epsilon=_epsilon(n)), lengths, total]


def _epsilon(n: Call) -> float:
    return n.float("epsilon", _EPSILON)


def root_mean_square_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and the inverse of the root mean square. Squares overflow in half precision."""
    wide = widened(x)
    axes = axes_from(axis, x)
    inverse = 1 / op.Sqrt(op.ReduceMean(wide * wide, axes) + epsilon)
    return (wide * inverse).cast(scale.dtype) * scale, inverse
