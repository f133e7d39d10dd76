"""The logarithm of a probability, taken from the logits behind it, where it cannot round to log(0)."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import widened
from onnx_autodiff.emit.tensor import Operator, Tensor, op
from onnx_autodiff.graph.scopes import operator_name

_COPIES = ("Identity", "Cast")
_LAYOUTS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather")
_L1_NORMALIZER = "ai.onnx.ml.Normalizer"
_TINY = 1e-30


def activation_behind(y: Tensor) -> ir.Node | None:
    """The Softmax or Sigmoid whose probabilities `y` holds, as they are or rearranged."""
    node = y.value.producer()
    if node is None or operator_name(node) in ("Softmax", "Sigmoid"):
        return node
    found = [activation_behind(x) for x in _probabilities_read_by(node)]
    return found[0] if found and all(found) else None


def log_of(y: Tensor, *, complement: bool = False) -> Tensor:
    """`log(y)`, or `log(1 - y)`, for a `y` that has an activation behind it."""
    node = y.value.producer()
    assert node is not None
    inputs = [None if value is None else Tensor(value) for value in node.inputs]
    sources = _probabilities_read_by(node)
    match operator_name(node), inputs:
        case "Sigmoid", [Tensor() as z]:
            return -softplus(widened(z) if complement else -widened(z))
        case "Softmax" | "ai.onnx.ml.Normalizer", _ if complement:
            return op.Log(op.Max(1 - widened(y), _TINY))
        case "Softmax", [Tensor() as z]:
            return op.LogSoftmax(widened(z), **node.attributes)
        case "ai.onnx.ml.Normalizer", _:
            return op.LogSoftmax(log_of(sources[0]), axis=-1)
        case "Sub", _:
            return log_of(sources[0], complement=not complement)
    logs = [log_of(x, complement=complement) for x in sources]
    return (
        logs[0] if node.op_type in _COPIES else Operator(node.op_type)(*logs, *inputs[len(logs) :], **node.attributes)
    )


def softplus(z: Tensor) -> Tensor:
    """`log(1 + exp(z))`. It holds for any `shift`, so the kink in that leaves no trace in a derivative."""
    shift = op.Max(z, 0)
    return shift + op.Log(op.Exp(-shift) + op.Exp(z - shift))


def _probabilities_read_by(node: ir.Node) -> list[Tensor]:
    """The inputs that make the output a probability, if they are."""
    operator, inputs = operator_name(node), [Tensor(value) for value in node.inputs if value is not None]
    if operator == "Concat":
        return inputs
    if operator == "Sub":  # scikit-learn writes a binary classifier's two columns as 1 - p and p.
        return inputs[1:] if inputs[0].numbers == [1] and inputs[1].shape == Tensor(node.outputs[0]).shape else []
    if operator == _L1_NORMALIZER:
        return inputs if node.attributes.get_string("norm") == "L1" else []
    return inputs[:1] if operator in (*_COPIES, *_LAYOUTS) and inputs[0].facts.is_float else []
