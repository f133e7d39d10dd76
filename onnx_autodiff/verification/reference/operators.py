"""Choosing, for each node, the most exact way to compute it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.verification.reference import (  # noqa: F401 (they register their kernels)
    containers,
    elementwise,
    normalization,
    quantized,
    recurrent,
    windows,
)
from onnx_autodiff.verification.reference.registry import KERNELS, Visit, listed
from onnx_autodiff.verification.reference.single import NodeSession, function_body
from onnx_autodiff.verification.values import Datum, as_float


class Evaluator(StrEnum):
    ONNXRUNTIME = "onnxruntime float64"
    NUMPY = "numpy float64"
    DIFFERENCES = "onnxruntime on differences"
    FLOAT32 = "onnxruntime float32"


# ONNX defines these as functions, but onnxruntime has exact float64 kernels, which are faster.
_DIRECT = {"Clip", "Gemm", "LogSoftmax", "Range", "Relu", "Softmax", "GreaterOrEqual", "LessOrEqual"}

# Affine in the input at this index.
_AFFINE = {"Resize": 0, "Col2Im": 0, "MaxUnpool": 0, "OneHot": 2}


@dataclass(frozen=True)
class Method:
    """`compute` takes the inputs and, in a replay, the node's recorded visit."""

    evaluator: Evaluator
    compute: Callable[[list[Datum], Visit | None], list[Datum]]


def choose(n: Attributes, opsets: dict[str, int], inputs: list[Datum], runtime: Runtime) -> Method | ir.Graph:
    """A method for inputs of these types, or the function body to run in the node's place."""
    name = operator_name(n.node)
    if name in KERNELS:
        return Method(Evaluator.NUMPY, lambda inputs, _: listed(KERNELS[name](n, *inputs)))
    if not n.node.domain and name not in _AFFINE:
        is_direct = name in _DIRECT or name.startswith("Reduce")
        if not is_direct and (body := function_body(n, opsets[""], inputs)) is not None:
            return body
        with contextlib.suppress(RunError):  # There is no float64 kernel.
            exact = NodeSession(n, opsets, inputs, runtime)
            return Method(Evaluator.ONNXRUNTIME, lambda inputs, _: as_float(exact(inputs)))
    session = NodeSession(n, opsets, as_float(inputs, np.float32), runtime)

    def in_float32(inputs: list[Datum]) -> list[Datum]:
        outputs: list[Datum] = as_float(session(as_float(inputs, np.float32)))
        return outputs

    if name in _AFFINE:
        return Method(Evaluator.DIFFERENCES, lambda inputs, then: _affine(in_float32, _AFFINE[name], inputs, then))
    return Method(Evaluator.FLOAT32, lambda inputs, _: in_float32(inputs))


def _affine(
    function: Callable[[list[Datum]], list[Datum]], index: int, inputs: list[Datum], then: Visit | None
) -> list[Datum]:
    """f(x + d) = f(x) + f(d) - f(0), in which float32 rounds d by a fraction of d, not by a fraction of x."""
    if then is None:
        return function(inputs)
    if not all(np.array_equal(*pair) for at, pair in enumerate(zip(inputs, then.inputs)) if at != index):
        raise RunError("only its data can be varied exactly, but its other inputs vary too")
    change = np.nan_to_num(inputs[index] - then.inputs[index])
    (moved,), (origin,) = (function([*inputs[:index], d, *inputs[index + 1 :]]) for d in (change, 0 * change))
    return [then.outputs[0] + (moved - origin)]
