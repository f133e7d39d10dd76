"""A value that is computed one way and differentiated another."""

from __future__ import annotations

from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.primitives.registry import lowering
from onnx_autodiff.shapes.elementwise import identity
from onnx_autodiff.shapes.infer import shape_rule

STRAIGHT_THROUGH = f"{PRIVATE_DOMAIN}.StraightThrough"

shape_rule(STRAIGHT_THROUGH)(identity)


def straight_through(exact: Tensor, surrogate: Tensor | None = None) -> Tensor:
    """The value of `exact`, with the gradient of `surrogate`. Without a surrogate it is a constant."""
    inputs = [exact.value, None if surrogate is None else surrogate.value]
    return Tensor(current_builder().emit("StraightThrough", inputs, domain=PRIVATE_DOMAIN)[0])


@lowering("StraightThrough")
def _exact(n: Call) -> Tensor:
    return n.inputs[0]
