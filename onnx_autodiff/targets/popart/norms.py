"""Forms of the normalisations that opset 11 has and PopART lacks."""

from __future__ import annotations

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.schemas import MVN_EPSILON
from onnx_autodiff.targets.opsets import norms as shared
from onnx_autodiff.targets.popart.registry import form
from onnx_autodiff.targets.popart.static import sizes


@form("BatchNormalization")
def batch_normalization(n: Call) -> list[Tensor] | None:
    """PopART's own serves only for inference: its saved statistics are not ONNX's."""
    return shared.batch_normalization(n) if len(sizes(n.output)) >= 3 else shared.batch_normalization_by_formula(n)


@form("MeanVarianceNormalization")
def mean_variance_normalization(n: Call) -> Tensor:
    centred, _, variance = shared.moments(n.inputs[0], n.ints("axes"))
    return (centred / (op.Sqrt(variance) + MVN_EPSILON)).cast(n.output.dtype)


@form("LpNormalization")
def lp_normalization(n: Call) -> Tensor:
    (x,) = n.inputs
    norm = (op.ReduceL1 if n.int("p") == 1 else op.ReduceL2)(x, [n.int("axis")])
    return x / op.Where(op.Equal(norm, 0), 1, norm)
