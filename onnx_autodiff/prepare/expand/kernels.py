"""Kernel methods as skl2onnx writes them: support vector machines, and the distances of a Gaussian process."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import as_matrix, dim, full, reshape, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.classical import ML, class_labels
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, understand
from onnx_autodiff.prepare.expand.registry import expansion

_FLOAT = ir.DataType.FLOAT
_LEAST_CHANCE, _MOST_ROUNDS, _CLOSE_ENOUGH = 1e-7, 100, 0.005  # As in onnxruntime


@expansion(f"{MICROSOFT}.CDist")
def distances(n: Call) -> Tensor:
    """From differences, so that a point's distance from itself is 0, and so is its gradient."""
    understand(n, "metric", needs=range(2))
    (a, b), metric = n.inputs, n.string("metric", "sqeuclidean")
    if metric not in ("euclidean", "sqeuclidean"):
        raise Unsupported(f"its metric {metric} is not supported")
    return (op.ReduceL2 if metric == "euclidean" else op.ReduceSumSquare)(op.Unsqueeze(a, [1]) - b, [2], keepdims=0)


@expansion(f"{ML}.SVMRegressor")
def regressor(n: Call) -> Tensor:
    count, weights = n.int("n_supports"), np.array(n.floats("coefficients"), np.float32)
    features = _kernel(n, count) if count else as_matrix(n.inputs[0].cast(_FLOAT))
    scores = features @ weights[: count or None, None] + n.floats("rho")[0]
    return (scores > 0).cast(_FLOAT) * 2 - 1 if n.int("one_class") else scores


@expansion(f"{ML}.SVMClassifier")
def classifier(n: Call) -> list[Tensor]:
    """Each pair of classes has a score, which votes for one of the two."""
    sizes, labels = n.ints("vectors_per_class", []), class_labels(n)
    if not sum(sizes) or n.string("post_transform") != "NONE":
        raise Unsupported("it lacks support vectors, or has a post_transform")
    owners, pairs = np.repeat(range(len(sizes)), sizes), list(itertools.combinations(range(len(sizes)), 2))
    table = np.reshape(n.floats("coefficients")[: (len(sizes) - 1) * len(owners)], (-1, len(owners)))
    weights = np.transpose([table[j - 1] * (owners == i) + table[i] * (owners == j) for i, j in pairs])
    scores = _kernel(n, len(owners)) @ weights + n.floats("rho")[: len(pairs)]
    firsts, seconds = (np.eye(len(sizes))[list(side)] for side in zip(*pairs))
    wins = (scores > 0).cast(_FLOAT)
    label = op.Gather(labels, op.ArgMax(wins @ firsts + (1 - wins) @ seconds, axis=1, keepdims=0))
    if not n.floats("prob_a", []):
        return [label, scores if len(pairs) > 1 else op.Concat(-scores, scores, axis=1)]
    chances = op.Clip(op.Sigmoid(-(scores * n.floats("prob_a") + n.floats("prob_b"))), _LEAST_CHANCE, 1 - _LEAST_CHANCE)
    places = np.einsum("pi,pj->pij", firsts, seconds)
    beats = chances @ places.reshape(len(pairs), -1) + (1 - chances) @ places.swapaxes(1, 2).reshape(len(pairs), -1)
    return [label, _coupled(reshape(beats, dim(scores, 0), len(sizes), len(sizes)), len(sizes))]


def _kernel(n: Call, count: int) -> Tensor:
    """Between each example and each of the support vectors."""
    x, vectors = as_matrix(n.inputs[0].cast(_FLOAT)), np.reshape(n.floats("support_vectors"), (count, -1))
    gamma, offset, degree = n.floats("kernel_params", []) or (0, 0, 0)
    match n.string("kernel_type"):
        case "LINEAR":
            return x @ vectors.T
        case "POLY":
            return op.Pow(x @ vectors.T * gamma + offset, constant(degree, _FLOAT))
        case "SIGMOID":
            return op.Tanh(x @ vectors.T * gamma + offset)
        case _:
            return op.Exp(op.ReduceSumSquare(op.Unsqueeze(x, [1]) - vectors, [2], keepdims=0) * -gamma)


def _coupled(beats: Tensor, classes: int) -> Tensor:
    """From the chance that each class beats each other one. The iteration stops early, and so defines the result."""
    loses, units = op.Transpose(beats, perm=[0, 2, 1]), np.eye(classes)
    diagonal = op.ReduceSum(loses * loses, [2])
    form = diagonal * units - beats * loses

    def slack(p: Tensor) -> Tensor:
        image = form @ p
        return op.ReduceSum(p * image, [1]) - image

    def improve(_: Tensor, carries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        p = before = carries[0]
        for unit in units[..., None]:
            change = slack(p) / diagonal * unit
            p = (p + change) / (1 + op.ReduceSum(change, [1]))
        return [op.Where(op.ReduceMax(op.Abs(slack(before)), [1]) < _CLOSE_ENOUGH / classes, before, p)], []

    (p,), _ = loop(constant(_MOST_ROUNDS), [full(vector(dim(beats, 0), classes, 1), 1 / classes, _FLOAT)], improve)
    return op.Squeeze(p, [2])
