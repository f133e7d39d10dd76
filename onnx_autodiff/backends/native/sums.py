"""Sums over leading and trailing axes, as for a bias's gradient or a norm. onnxruntime takes these on one thread."""

from __future__ import annotations

from onnx_autodiff.backends.native.kernel import Kernel, is_small
from onnx_autodiff.backends.native.strides import is_plain
from onnx_autodiff.emit.call import Call
from onnx_autodiff.graph.scopes import operator_name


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
    settings = (first, first + len(kept), n.int("keepdims"), operator == "ReduceSumSquare", operator == "ReduceMean")
    return Kernel.calling("sums", [n.node], [x.value], f"sum(call, {', '.join(f'{own:d}' for own in settings)})")
