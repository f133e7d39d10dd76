"""Sums over leading and trailing axes, as for a bias's gradient or a norm. onnxruntime takes these on one thread."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.backends.native.formulas import is_square
from onnx_autodiff.backends.native.kernel import Kernel, is_small
from onnx_autodiff.backends.native.strides import is_plain
from onnx_autodiff.emit.call import Call
from onnx_autodiff.graph.scopes import input_of, made_by, only_reader, operator_name
from onnx_autodiff.shapes.facts import facts_of


def reduction(n: Call) -> Kernel | None:
    if (operator := operator_name(n.node)) not in ("ReduceSum", "ReduceSumSquare", "ReduceMean"):
        return None
    x, given = n.inputs[0], n.optional(1)
    axes = n.ints("axes", []) if given is None else given.numbers
    if not (x.rank and is_plain(x.value) and is_plain(n.output.value)) or is_small(x.value):
        return None
    if axes is None or (not axes and n.int("noop_with_empty_axes", 0)):
        return None
    kept = [axis for axis in range(x.rank) if axes and axis not in axes and axis - x.rank not in axes]
    first = min(kept, default=0)
    if kept != list(range(first, first + len(kept))):
        return None
    settings = (first, first + len(kept), n.int("keepdims"), operator == "ReduceMean")
    factors = [x.value] * 2 if operator == "ReduceSumSquare" else _factors(x.value)
    return Kernel.calling("sums", [n.node], factors, f"sum(call, {', '.join(f'{own:d}' for own in settings)})")


def _factors(terms: ir.Value) -> list[ir.Value]:
    """A product that is only summed need not be stored."""
    if (node := made_by(terms, "Mul", "Pow")) is None or only_reader(terms) is None:
        return [terms]
    factors = [input_of(node), input_of(node, 0 if is_square(node) else 1)]
    is_even = all(is_plain(x) and facts_of(x).shape == facts_of(terms).shape for x in factors)
    return factors if is_even and (node.op_type == "Mul" or is_square(node)) else [terms]
