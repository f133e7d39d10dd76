"""Einsum. The gradient of each operand is another Einsum, in which it has changed places with the result."""

from __future__ import annotations

import string

from onnx_autodiff.emit.arrays import dim, identity_matrix, same_shape, shape_of
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.rules.registry import Grads, gradient_rule
from onnx_autodiff.shapes.einsum import ELLIPSIS, format_equation, parse_equation


@gradient_rule("Einsum")
def einsum(n: Call, g: Tensor) -> Grads:
    terms, result = parse_equation(n.string("equation"))
    operands = list(zip(terms, n.inputs))
    return [
        _gradient(term, x, [(result, g), *operands[:index], *operands[index + 1 :]]) if n.wants(index) else None
        for index, (term, x) in enumerate(operands)
    ]


def _gradient(term: str, x: Tensor, factors: list[tuple[str, Tensor]]) -> Tensor:
    elsewhere = "".join(labels for labels, _ in factors)
    unused = (letter for letter in string.ascii_letters if letter not in elsewhere + term)
    target = ""
    for position, label in enumerate(term):
        if label in target:  # A diagonal.
            target += next(unused)
            size = dim(x, position - len(term) if ELLIPSIS in term[:position] else position)
            factors.append((label + target[-1], identity_matrix(size, size, x.dtype)))
        else:
            target += label
            if label not in elsewhere and term.count(label) == 1:  # Summed within this operand alone.
                factors.append((label, constant([1], x.dtype)))
    if ELLIPSIS in elsewhere and ELLIPSIS not in term:
        target = ELLIPSIS + target
    terms, tensors = zip(*factors)
    product = op.Einsum(*tensors, equation=format_equation(terms, target))
    # An axis of size 1 is broadcast, be it in `x` or in all the others.
    return sum_to(product if same_shape(product, x) else op.Expand(product, shape_of(x)), x)
