"""The differentiable operators of `ai.onnx.ml`, which skl2onnx writes. They give float32 whatever they take."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import as_matrix, count, reshape
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.scopes import producer_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.prepare.expand.registry import expansion

ML = "ai.onnx.ml"
LINEAR_MODELS = (f"{ML}.LinearClassifier", f"{ML}.LinearRegressor")
LIFTED = "onnx_autodiff.lifted"  # In a node's meta: the values that stand for its attributes.

ONE_OF_SEVERAL = "onnx_autodiff.one_of_several"  # In a Sigmoid's meta: its results are those of rival classes.
_FLOAT = ir.DataType.FLOAT


@expansion(f"{ML}.Scaler")
def scaler(n: Call) -> Tensor:
    x = n.inputs[0] if n.inputs[0].facts.is_float else n.inputs[0].cast(_FLOAT)
    return ((x - n.floats("offset", [0.0])) * n.floats("scale", [1.0])).cast(_FLOAT)


@expansion(f"{ML}.Normalizer")
def normalizer(n: Call) -> Tensor:
    x = n.inputs[0].cast(_FLOAT)
    reduction = {"MAX": op.ReduceMax, "L1": op.ReduceL1, "L2": op.ReduceL2}.get(n.string("norm"))
    if reduction is None:
        raise Unsupported(f"its norm {n.string('norm')} is not supported")
    norm = reduction(x, [-1])
    return x / op.Where(op.Equal(norm, 0), 1, norm)


@expansion(f"{ML}.Imputer")
def imputer(n: Call) -> Tensor:
    (x,) = n.inputs
    if not x.facts.is_float:
        raise Unsupported("it fills in integers")
    marker = n.float("replaced_value_float")
    return op.Where(op.IsNaN(x) if np.isnan(marker) else op.Equal(x, marker), n.floats("imputed_value_floats"), x)


@expansion(f"{ML}.ArrayFeatureExtractor")
def array_feature_extractor(n: Call) -> Tensor:
    x, indices = n.inputs
    picked = op.Gather(x, reshape(indices, count(indices)), axis=-1)
    return picked if (x.rank or 0) > 1 else op.Expand(picked, [1, 1])  # A vector gives one row.


@expansion(f"{ML}.LinearRegressor")
def linear_regressor(n: Call) -> Tensor:
    scores = _scores(n)
    return scores if n.int("targets") == 1 and n.string("post_transform") != "PROBIT" else _transformed(n, scores)


@expansion(f"{ML}.LinearClassifier")
def linear_classifier(n: Call) -> list[Tensor]:
    scores, labels = _scores(n), class_labels(n)
    if len(n.floats("intercepts")) > 1:
        return [op.Gather(labels, op.ArgMax(scores, axis=1, keepdims=0)), _transformed(n, scores)]
    if labels.shape != (2,) or n.string("post_transform") == "PROBIT":
        raise Unsupported("it has a single score, in a form that is not supported")
    label = op.Gather(labels, op.Squeeze(scores > 0, [1]).cast(ir.DataType.INT64))
    if n.string("post_transform") == "LOGISTIC":
        return [label, _logistic(op.Concat(-scores, scores, axis=1))]
    # From one score for two classes onnxruntime makes these two, even if `post_transform` is SOFTMAX.
    return [label, op.Concat(1 - scores, scores, axis=1)]


def class_labels(n: Call) -> Tensor:
    names = n.strings("classlabels_strings", [])
    return op.Constant(value_strings=names) if names else constant(n.ints("classlabels_ints", []))


def linear_parameters(n: Call) -> dict[str, Array]:
    """By attribute: the coefficients, with a row for each score, and the intercepts if they are used."""
    intercepts, coefficients = (np.array(n.floats(name, []), np.float32) for name in ("intercepts", "coefficients"))
    rows = n.int("targets") if n.node.op_type == "LinearRegressor" else len(intercepts)
    features = n.inputs[0].shape[-1] if n.inputs[0].shape else None
    if rows <= 0 or (coefficients.size % rows and not isinstance(features, int)):
        raise Unsupported("its coefficients do not fit the number of its scores")
    if isinstance(features, int):
        if coefficients.size < rows * features:
            raise Unsupported("it has too few coefficients for its input")
        coefficients = coefficients[: rows * features]  # The kernel reads no more.
    return {"coefficients": coefficients.reshape(rows, -1)} | (
        {"intercepts": intercepts} if len(intercepts) == rows else {}
    )


def _scores(n: Call) -> Tensor:
    parameters = n.node.meta.get(LIFTED) or map(constant, linear_parameters(n).values())
    return op.Gemm(as_matrix(n.inputs[0].cast(_FLOAT)), *parameters, transB=1)


def _transformed(n: Call, scores: Tensor) -> Tensor:
    match n.string("post_transform"):
        case "NONE":
            return scores
        case "LOGISTIC":
            return _logistic(scores) if n.node.op_type == "LinearClassifier" else op.Sigmoid(scores)
        case "SOFTMAX":
            return op.Softmax(scores)
        case other:
            raise Unsupported(f"its post_transform {other} is not supported")


def _logistic(scores: Tensor) -> Tensor:
    probabilities = op.Sigmoid(scores)
    producer_of(probabilities.value).meta[ONE_OF_SEVERAL] = True
    return probabilities
