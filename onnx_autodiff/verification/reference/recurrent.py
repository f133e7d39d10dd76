"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.verification.reference.registry import kernel

Activation = Callable[[Array], Array]

# Each with the defaults of the parameters that it takes: alpha, then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: np.exp(-np.logaddexp(-x, 0)), ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: np.where(x > 0, x, alpha * x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), (1.0,)),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
}


@dataclass(frozen=True)
class Cell:
    """One direction of a layer. A step takes the projected input and the state, and gives the next state."""

    n: Attributes
    r: Array
    bias: Array
    peepholes: Array
    activations: list[Activation]

    def rnn(self, x: Array, h: Array) -> list[Array]:
        return [self.activations[0](self._clip(x + h @ self.r.T + self.bias))]

    def gru(self, x: Array, h: Array) -> list[Array]:
        f, g = self.activations
        gates = 2 * h.shape[-1]
        update, reset = np.split(f(self._clip(x[:, :gates] + h @ self.r[:gates].T + self.bias[:gates])), 2, -1)
        r, bias = self.r[gates:].T, self.bias[gates:]
        memory = reset * (h @ r + bias) if self.n.int("linear_before_reset") else (reset * h) @ r + bias
        return [(1 - update) * g(self._clip(x[:, gates:] + memory)) + update * h]

    def lstm(self, x: Array, h: Array, c: Array) -> list[Array]:
        f, g, squash = self.activations
        enter, leave, keep, candidate = np.split(x + h @ self.r.T + self.bias, 4, -1)
        peep_enter, peep_leave, peep_keep = np.split(self.peepholes, 3)
        enter = f(self._clip(enter + peep_enter * c))
        keep = 1 - enter if self.n.int("input_forget") else f(self._clip(keep + peep_keep * c))
        c = keep * c + enter * g(self._clip(candidate))
        return [f(self._clip(leave + peep_leave * c)) * squash(c), c]

    def _clip(self, x: Array) -> Array:
        limit = self.n.float("clip", np.inf)
        return x.clip(-limit, limit)


_LAYERS: dict[str, tuple[Callable[..., list[Array]], list[str]]] = {
    "RNN": (Cell.rnn, ["tanh"]),
    "GRU": (Cell.gru, ["sigmoid", "tanh"]),
    "LSTM": (Cell.lstm, ["sigmoid", "tanh", "tanh"]),
}


@kernel(*_LAYERS)
def recurrent_layer(
    n: Attributes,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
) -> tuple[Array, ...]:
    def time_major(array: Array) -> Array:
        return array.swapaxes(0, 1) if n.int("layout") else array

    step, defaults = _LAYERS[n.node.op_type]
    x = time_major(x)
    (steps, batch, _), (directions, gates, hidden) = x.shape, r.shape
    bias = np.zeros((directions, 2 * gates)) if bias is None else bias
    peepholes = np.zeros((directions, 3 * hidden)) if peepholes is None else peepholes
    lengths = np.full(batch, steps) if lengths is None else lengths
    given = (h, c) if step is Cell.lstm else (h,)
    states = np.stack(
        [np.zeros((directions, batch, hidden)) if state is None else time_major(state) for state in given]
    )
    activations = _activations(n, n.strings("activations") if n.has("activations") else defaults * directions)
    y = np.zeros((steps, directions, batch, hidden))
    for way in range(directions):
        cell = Cell(n, r[way], bias[way, gates:], peepholes[way], [next(activations) for _ in defaults])
        projected = x @ w[way].T + bias[way, :gates]
        for t in reversed(range(steps)) if way or n.string("direction") == "reverse" else range(steps):
            running = (t < lengths)[:, None]
            states[:, way] = np.where(running, step(cell, projected[t], *states[:, way]), states[:, way])
            y[t, way] = np.where(running, states[0, way], 0)
    states[:, :, lengths == 0] = 0  # onnxruntime gives zeros for an empty sequence, not its initial state.
    return y.transpose(2, 0, 1, 3) if n.int("layout") else y, *map(time_major, states)


def _activations(n: Attributes, names: list[str]) -> Iterator[Activation]:
    supplies = iter(n.floats("activation_alpha", [])), iter(n.floats("activation_beta", []))

    def bind(function: Callable[..., Array], defaults: tuple[float, ...]) -> Activation:
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults)]
        return lambda x: function(x, *parameters)

    return (bind(*_ACTIVATIONS[name.lower()]) for name in names)
