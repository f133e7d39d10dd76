"""Einsum's equations, and the shape of its result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from onnx_autodiff.shapes.elementwise import broadcast_shapes
from onnx_autodiff.shapes.facts import Facts, Shape
from onnx_autodiff.shapes.infer import Site, shape_rule

ELLIPSIS = "*"  # One character, like every other label.


def parse_equation(equation: str) -> tuple[list[str], str]:
    """The labels of each operand, and those of the result."""
    operands, arrow, result = "".join(equation.split()).replace("...", ELLIPSIS).partition("->")
    if not arrow:
        once = sorted(label for label in operands if label.isalpha() and operands.count(label) == 1)
        result = (ELLIPSIS if ELLIPSIS in operands else "") + "".join(once)
    return operands.split(","), result


def format_equation(terms: Iterable[str], result: str) -> str:
    return f"{','.join(terms)}->{result}".replace(ELLIPSIS, "...")


@shape_rule("Einsum")
def einsum(n: Site) -> Facts | None:
    terms, result = parse_equation(n.string("equation"))
    spans: dict[str, list[Shape]] = defaultdict(list)
    for term, x in zip(terms, n.inputs, strict=True):
        if x.shape is None:
            return x.shaped(None)
        start = 0
        for label in term:
            width = len(x.shape) - len(term) + 1 if label == ELLIPSIS else 1
            spans[label].append(x.shape[start : start + width])
            start += width
    return n.inputs[0].shaped([size for label in result for size in broadcast_shapes(spans[label]) or ()])
