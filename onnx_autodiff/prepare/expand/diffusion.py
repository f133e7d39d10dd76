"""The operators that onnxruntime's optimizer writes for diffusion models. Its CPU has no kernel for them."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import dim, move_axis, reshape, reshape_like, widened
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, understand
from onnx_autodiff.prepare.expand.fused import CONV_ATTRIBUTES
from onnx_autodiff.prepare.expand.registry import expansion


@expansion(f"{MICROSOFT}.GroupNorm")
def group_norm(n: Call) -> Tensor:
    """Its scale and bias are float32 even where the image is not."""
    understand(n, "groups", "epsilon", "activation", "channels_last", needs=range(3))
    x, channels = n.inputs[0], -1 if n.int("channels_last", 1) else 1
    image = widened(move_axis(x, channels, 1))
    rows = reshape(image, dim(image, 0), n.int("groups"), -1)
    centred = rows - op.ReduceMean(rows, [2])
    normalized = centred / op.Sqrt(op.ReduceMean(centred * centred, [2]) + n.float("epsilon", 1e-5))
    gamma, beta = (op.Unsqueeze(vector.cast(image.dtype), [1, 2]) for vector in n.inputs[1:])
    y = reshape_like(normalized, image) * gamma + beta
    return move_axis(y * op.Sigmoid(y) if n.int("activation", 0) else y, 1, channels).cast(x.dtype)


@expansion(f"{MICROSOFT}.NhwcConv")
def nhwc_conv(n: Call) -> Tensor:
    """The weight has its channels last too."""
    understand(n, *CONV_ATTRIBUTES, needs=(0, 1), takes=[2])
    x, weight = (move_axis(operand, -1, 1) for operand in n.inputs[:2])
    y = op.Conv(x, weight, n.optional(2), **{name: n.node.attributes.get(name) for name in CONV_ATTRIBUTES})
    return move_axis(y, 1, -1)


@expansion(f"{MICROSOFT}.BiasSplitGelu")
def bias_split_gelu(n: Call) -> Tensor:
    understand(n, needs=(0, 1))
    value, gate = op.Split.outputs(2, n.inputs[0] + n.inputs[1], axis=-1, num_outputs=2)
    return value * op.Gelu(gate)


@expansion(f"{MICROSOFT}.BiasAdd")
def bias_add(n: Call) -> Tensor:
    understand(n, needs=range(3))
    x, bias, skip = n.inputs
    return x + bias + skip
