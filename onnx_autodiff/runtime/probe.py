"""Fitting a new head to the frozen features in closed form, so that training starts from a linear probe.

From a random head, the first steps would bend good features to fit it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np

from onnx_autodiff.edits.head import FEATURES
from onnx_autodiff.edits.outline import LOGITS
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.state import HEAD_WEIGHTS
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.evaluation import Evaluator
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.objective import Term
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.stepper import Stepper

PROBED = ("cross-entropy", "focal", "bce", "binary-focal", "mse", "l1", "huber")
_MOST_ROWS = 8192
_LEAST_PENALTY = 1e-5  # Relative to the features' size. Huge weights on faint differences would not survive a step.
_PENALTIES = np.geomspace(1e-5, 1, 21)  # Relative to the features' total variance
# A head that is sure of the training data would leave the layers before it only its few mistakes to learn from.
_CONFIDENCE = 1 / 3
_SHARPNESSES, _THRESHOLDS = np.geomspace(1, 32, 21), np.linspace(0.1, 0.9, 9)


def probed_term(stepper: Stepper, evaluator: Evaluator) -> Term:
    terms = (term for term in stepper.objective.terms if term.output == LOGITS and term.found.target)
    term = next((term for term in terms if term.kind in PROBED), None)
    if term is None or FEATURES not in evaluator.others or not stepper.signature.trained.issuperset(HEAD_WEIGHTS):
        raise UsageError(f"--probe needs a step model with --head, and one of the losses {', '.join(PROBED)}.")
    return term


def probe(stepper: Stepper, evaluator: Evaluator, batches: Iterable[Batch], ranks: Ranks) -> None:
    """`batches` are this rank's own. It must come before the first step, while the state is in main memory."""
    term, (weight, bias) = probed_term(stepper, evaluator), map(stepper.state.arrays().__getitem__, HEAD_WEIGHTS)
    axis, rows, count = 1 if weight.ndim > 2 else -1, [], 0
    for batch in batches:
        features, target = np.moveaxis(evaluator.fetch([FEATURES], batch)[0], axis, -1), batch[str(term.found.target)]
        counts = stepper.objective.counted(term, batch)
        if not term.labels:
            target, counts = np.moveaxis(target, axis, -1), np.moveaxis(counts, axis, -1)[..., 0]
        stride = -(-counts.size // (_MOST_ROWS // 8))  # So that a few images do not fill it with their pixels
        rows.append((features[counts][::stride], target[counts][::stride]))
        if (count := count + len(rows[-1][0])) >= _MOST_ROWS / ranks.size:
            break
    x, y = (np.concatenate(part).astype(float) for part in zip(*itertools.chain(*ranks.gathered(rows))))
    if len(x) > 1 and np.isfinite(x).all() and np.isfinite(y).all() and np.ptp(x, 0).any():
        y = np.equal.outer(y, np.arange(len(bias))).astype(float) if term.labels else y
        confidence = 1 if stepper.signature.trained == set(HEAD_WEIGHTS) else _CONFIDENCE
        matrix, bias[:] = ranks.from_first(lambda: _fitted(x, y, term, confidence))
        weight[:] = matrix.T.reshape(weight.shape)


def _fitted(x: Array, y: Array, term: Term, confidence: float) -> tuple[Array, Array]:
    """For classes, the predicted shares are then made logits, by the factor and offset that fit the left-out rows."""
    matrix, bias, held_out = _ridge(x, y)
    if term.kind in ("mse", "l1", "huber"):
        return matrix, bias

    def loss(choice: tuple[float, float]) -> float:
        logits = choice[0] * (held_out - choice[1])
        partition = np.logaddexp.reduce(logits, 1) if term.labels else np.logaddexp(0, logits)
        return float(partition.sum() - (logits * y).sum())

    sharpness, threshold = min(itertools.product(_SHARPNESSES, [0.0] if term.labels else _THRESHOLDS), key=loss)
    return confidence * sharpness * matrix, confidence * sharpness * (bias - threshold)


def _ridge(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """With the penalty that best predicts each row from the others. Also returns those predictions."""
    centred, wanted = x - x.mean(0), y - y.mean(0)
    u, singular, vt = np.linalg.svd(centred, full_matrices=False)
    squares, projected = singular**2, u.T @ wanted

    def errors(penalty: float) -> Array:
        kept = squares / (squares + penalty)
        leverage = (u * u) @ kept + 1 / len(x)
        return np.asarray((wanted - u @ (kept[:, None] * projected)) / (1 - leverage[:, None]))

    penalties = np.maximum(_PENALTIES * squares.sum(), _LEAST_PENALTY * np.sum(x * x))
    penalty = min(penalties, key=lambda penalty: np.sum(errors(penalty) ** 2))
    matrix = vt.T @ ((singular / (squares + penalty))[:, None] * projected)
    return matrix, y.mean(0) - x.mean(0) @ matrix, y - errors(penalty)
