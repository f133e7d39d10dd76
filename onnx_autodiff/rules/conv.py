"""Convolutions, in any number of dimensions."""

from __future__ import annotations

from collections.abc import Callable

from onnx_autodiff.emit.arrays import along, ones_vector, rank_of, reshape, reshape_like, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.primitives.broadcast import sum_to
from onnx_autodiff.primitives.conv import conv_input_grad, conv_weight_grad, windows_of
from onnx_autodiff.rules.registry import Grads, gradient_rule

_MAX_RANK = 5


@gradient_rule("Conv")
def conv(n: Call, g: Tensor) -> Grads:
    def grads(x: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        windows = windows_of(n, w, large=x, small=g)
        return conv_input_grad(g, w, windows, like=x), conv_weight_grad(g, x, windows, like=w)

    return _with_known_rank(n, g, grads)


@gradient_rule("ConvTranspose")
def conv_transpose(n: Call, g: Tensor) -> Grads:
    def grads(x: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        windows = windows_of(n, w, large=g, small=x)
        padded = windows.padded(g, shape_of(x, 2), shape_of(w, 2))
        covered = op.Slice(padded, [0] * len(windows.axes), windows.span(shape_of(x, 2), shape_of(w, 2)), windows.axes)
        dx = op.Conv(covered, w, strides=windows.strides, dilations=windows.dilations, group=windows.group)
        return dx, conv_weight_grad(x, g, windows, like=w)

    return _with_known_rank(n, g, grads)


def _with_known_rank(n: Call, g: Tensor, grads: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]) -> Grads:
    (x, w), bias = n.inputs[:2], n.optional(2)
    given = [len(n.ints(name)) + 2 for name in ("kernel_shape", "strides", "dilations") if n.has(name)]
    given += [len(n.ints("pads")) // 2 + 2] if n.has("pads") else []
    # If nothing tells the rank, no attribute depends on it, and axes of size 1 change nothing.
    rank = x.rank or w.rank or next(iter(given), _MAX_RANK)
    dx, dw = grads(*(t if t.rank == rank else _with_rank(t, rank) for t in (x, w, g)))
    db = None if bias is None else reshape_like(sum_to(g, along(bias, 1, g)), bias)
    return dx if x.rank else reshape_like(dx, x), dw if w.rank else reshape_like(dw, w), db


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return reshape(x, op.Gather(vector(shape_of(x), ones_vector(rank - rank_of(x))), list(range(rank))))
