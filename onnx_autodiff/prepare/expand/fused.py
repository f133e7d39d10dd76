"""onnxruntime's fusions of a product or a bias with an activation."""

from __future__ import annotations

from onnx_autodiff.emit.arrays import move_axis, plus, swap_last_axes
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Operator, Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, understand
from onnx_autodiff.prepare.expand.registry import expansion

# The activations that can be fused, each with its attributes in the order of FusedConv's `activation_params`.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_GEMM = ("alpha", "beta", "transA", "transB")


@expansion(f"{MICROSOFT}.Gelu", f"{MICROSOFT}.BiasGelu", f"{MICROSOFT}.FastGelu")
def gelu(n: Call) -> Tensor:
    understand(n, needs=[0], takes=[1])
    return op.Gelu(plus(n.inputs[0], n.optional(1)), approximate="tanh" if n.node.op_type == "FastGelu" else "none")


@expansion(f"{MICROSOFT}.QuickGelu")
def quick_gelu(n: Call) -> Tensor:
    understand(n, "alpha", needs=[0])
    (x,) = n.inputs
    return x * op.Sigmoid(x * n.float("alpha", 1.702))


@expansion(f"{MICROSOFT}.FusedMatMul", f"{MICROSOFT}.TransposeMatMul")
def fused_matmul(n: Call) -> Tensor:
    understand(n, "alpha", "transA", "transB", "transBatchA", "transBatchB", needs=(0, 1))

    def arranged(x: Tensor, side: str) -> Tensor:
        x = move_axis(x, 0, -2) if n.int(f"transBatch{side}", 0) else x
        return swap_last_axes(x) if n.int(f"trans{side}", 0) else x

    return (arranged(n.inputs[0], "A") @ arranged(n.inputs[1], "B")) * n.float("alpha", 1.0)


@expansion(f"{MICROSOFT}.FusedGemm")
def fused_gemm(n: Call) -> Tensor:
    understand(
        n, *_GEMM, "activation", "activation_alpha", "activation_beta", "activation_gamma", needs=(0, 1), takes=[2]
    )
    y = op.Gemm(*n.inputs, **{name: n.node.attributes.get(name) for name in _GEMM})
    activation = _activation(n)
    settings = {name: n.node.attributes.get(f"activation_{name}") for name in _ACTIVATIONS[activation]}
    return Operator(activation)(y, **settings)


@expansion(f"{MICROSOFT}.FusedConv")
def fused_conv(n: Call) -> Tensor:
    understand(n, *CONV_ATTRIBUTES, "activation", "activation_params", needs=(0, 1), takes=(2, 3))
    y = op.Conv(*n.inputs[:2], n.optional(2), **{name: n.node.attributes.get(name) for name in CONV_ATTRIBUTES})
    y = plus(y, n.optional(3))
    if not n.has("activation"):
        return y
    parameters = n.floats("activation_params", [])
    if n.string("activation") == "Clip":
        return op.Clip(y, *parameters)
    activation = _activation(n)
    return Operator(activation)(y, **dict(zip(_ACTIVATIONS[activation], parameters)))


def _activation(n: Call) -> str:
    if (name := n.string("activation")) not in _ACTIVATIONS:
        raise Unsupported(f"its activation {name} is not supported")
    return name
