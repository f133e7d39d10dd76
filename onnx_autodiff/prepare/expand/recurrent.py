"""LSTM, GRU and RNN as Loops. The fused operators do not return their gates, which the gradient needs.

All that does not depend on the previous step is one matrix product before the Loop. Inside it, each example is a
column: a product then has the small state as the factor that a runtime packs, and each gate is one block of memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, as_matrix, dim, flip, full, reshape, swap_last_axes, transpose, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.registry import expansion

Activation = Callable[[Tensor], Tensor]
Cell = Callable[[Tensor, Sequence[Tensor]], list[Tensor]]  # From the projected input and the state to the next state

# The formula of each activation, and its parameters with their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float | None]]] = {
    "relu": (op.Relu, {}),
    "tanh": (op.Tanh, {}),
    "sigmoid": (op.Sigmoid, {}),
    "softsign": (op.Softsign, {}),
    "softplus": (op.Softplus, {}),
    "elu": (op.Elu, {"alpha": 1.0}),
    "leakyrelu": (op.LeakyRelu, {"alpha": 0.01}),
    "thresholdedrelu": (op.ThresholdedRelu, {"alpha": None}),
    "hardsigmoid": (op.HardSigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": None, "beta": None}),
    "scaledtanh": (lambda x, alpha, beta: alpha * op.Tanh(beta * x), {"alpha": None, "beta": None}),
}


@dataclass(frozen=True)
class Direction:
    """The parameters of one direction. `recurrence` is [gates * hidden, hidden], and each bias a column."""

    n: Call
    index: int
    hidden: Tensor
    recurrence: Tensor
    biases: tuple[Tensor, Tensor] | None
    activations: Sequence[Activation]

    @property
    def bias(self) -> Tensor | None:
        return None if self.biases is None else self.biases[0] + self.biases[1]

    def split(self, x: Tensor, *gates: int) -> list[Tensor]:
        return op.Split.outputs(len(gates), x, self.hidden * list(gates), axis=0)

    def clip(self, x: Tensor) -> Tensor:
        return op.Clip(x, -self.n.float("clip"), self.n.float("clip")) if self.n.has("clip") else x


@expansion("RNN")
def rnn(n: Call) -> list[Tensor]:
    def cell_of(d: Direction) -> tuple[Tensor | None, Cell]:
        (f,) = d.activations
        return d.bias, lambda x, state: [f(d.clip(op.Gemm(d.recurrence, state[0], x)))]

    return _run(n, cell_of, gates=1, states=1, activations=["Tanh"])


@expansion("GRU")
def gru(n: Call) -> list[Tensor]:
    def cell_of(d: Direction) -> tuple[Tensor | None, Cell]:
        f, g = d.activations
        for_gates, for_candidate = d.split(d.recurrence, 2, 1)

        def reset_first(x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            (h,), (x_gates, x_candidate) = state, d.split(x, 2, 1)
            z, r = d.split(f(d.clip(op.Gemm(for_gates, h, x_gates))), 1, 1)
            candidate = g(d.clip(op.Gemm(for_candidate, r * h, x_candidate)))
            return [candidate + z * (h - candidate)]

        def linear_first(x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            (h,), (x_gates, x_candidate) = state, d.split(x, 2, 1)
            h_gates, h_candidate = d.split(op.Gemm(d.recurrence, h, d.biases[1] if d.biases else None), 2, 1)
            z, r = d.split(f(d.clip(x_gates + h_gates)), 1, 1)
            candidate = g(d.clip(x_candidate + r * h_candidate))
            return [candidate + z * (h - candidate)]

        if n.int("linear_before_reset"):
            return d.biases[0] if d.biases else None, linear_first
        return d.bias, reset_first

    return _run(n, cell_of, gates=3, states=1, activations=["Sigmoid", "Tanh"])


@expansion("LSTM")
def lstm(n: Call) -> list[Tensor]:
    def cell_of(d: Direction) -> tuple[Tensor | None, Cell]:
        (f, g, h), given = d.activations, n.optional(7)
        peepholes = [] if given is None else d.split(_exactly(op.Gather(given, d.index), d.hidden * 3, 1), 1, 1, 1)

        def gate(z: Tensor, peephole: int, c: Tensor) -> Tensor:
            return f(d.clip(z + peepholes[peephole] * c if peepholes else z))

        def cell(x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            z_input, z_output, z_forget, z_cell = d.split(op.Gemm(d.recurrence, state[0], x), 1, 1, 1, 1)
            admit = gate(z_input, 0, state[1])
            retain = 1 - admit if n.int("input_forget") else gate(z_forget, 2, state[1])
            c = retain * state[1] + admit * g(d.clip(z_cell))
            return [gate(z_output, 1, c) * h(c), c]

        return d.bias, cell

    return _run(n, cell_of, gates=4, states=2, activations=["Sigmoid", "Tanh", "Tanh"])


def _run(
    n: Call, cell_of: Callable[[Direction], tuple[Tensor | None, Cell]], gates: int, states: int, activations: list[str]
) -> list[Tensor]:
    """`cell_of` gives the bias that joins the input's projection, and the cell."""
    (x, weight, recurrence), bias, lengths = n.inputs[:3], n.optional(3), n.optional(4)
    batch_first = [1, 0, 2] if n.int("layout") else [0, 1, 2]
    x = transpose(x if x.rank == 3 else reshape(x, dim(x, 0), dim(x, 1), dim(x, 2)), batch_first)
    steps, batch = dim(x, 0), dim(x, 1)
    hidden = vector(n.int("hidden_size")) if n.has("hidden_size") else dim(recurrence, -1)
    valid = None
    if lengths is not None:
        lengths = _exactly(lengths.cast(ir.DataType.INT64), batch, 1)
        valid = op.Unsqueeze(arange(steps), [1, 2]) < lengths
        x = op.Where(valid, x, 0)  # The padding may hold anything.
        valid = reshape(valid, steps, 1, batch)

    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[n.string("direction")]
    functions = list(_activations(n, activations * len(reversals)))
    outputs, finals = [], []
    for index, is_reversed in enumerate(reversals):
        pair = None if bias is None else _exactly(op.Gather(bias, index), 2, hidden * gates, 1)
        direction = Direction(
            n,
            index,
            hidden,
            _exactly(op.Gather(recurrence, index), hidden * gates, hidden),
            None if pair is None else (op.Gather(pair, 0), op.Gather(pair, 1)),
            functions[index * len(activations) :][: len(activations)],
        )
        input_bias, cell = cell_of(direction)
        projected = op.Gemm(op.Gather(weight, index), as_matrix(flip(x, 0) if is_reversed else x), input_bias, transB=1)
        initial = [
            full(vector(hidden, batch), 0, x.dtype)
            if (given := n.optional(5 + slot)) is None
            else swap_last_axes(_exactly(op.Gather(given, index, axis=n.int("layout")), batch, hidden))
            for slot in range(states)
        ]
        mask = flip(valid, 0) if valid is not None and is_reversed else valid
        by_step = transpose(_exactly(projected, hidden * gates, steps, batch), [1, 0, 2])
        y, *last = map(swap_last_axes, _over_time(cell, by_step, initial, mask))
        outputs.append(flip(y, 0) if is_reversed else y)
        # onnxruntime gives an empty sequence zeros, not its initial state.
        finals.append(last if lengths is None else [op.Where(lengths > 0, state, 0) for state in last])
    y = _stack(outputs, 2 if n.int("layout") else 1)
    by_state = [_stack(directions, n.int("layout")) for directions in zip(*finals)]
    return [transpose(y, [1, 0, 2, 3]) if n.int("layout") else y, *by_state]


def _over_time(cell: Cell, inputs: Tensor, initial: list[Tensor], valid: Tensor | None) -> list[Tensor]:
    """The outputs of all steps, and then the last state."""

    def step(t: Tensor, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        following = cell(op.Gather(inputs, t), state)
        if valid is None:
            return following, following[:1]
        running = op.Gather(valid, t)
        return [op.Where(running, *pair) for pair in zip(following, state)], [op.Where(running, following[0], 0)]

    last, (y,) = loop(dim(inputs, 0), initial, step)
    return [y, *last]


def _activations(n: Call, defaults: list[str]) -> Iterator[Activation]:
    """Each activation takes the next of the alphas and betas, if it has such a parameter."""
    given = {name: iter(n.floats(f"activation_{name}", [])) for name in ("alpha", "beta")}
    for name in n.strings("activations") if n.has("activations") else defaults:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"it has the unknown activation {name}")
        formula, parameters = _ACTIVATIONS[name.lower()]
        settings = {parameter: next(given[parameter], default) for parameter, default in parameters.items()}
        if None in settings.values():
            raise Unsupported(f"it gives no activation_alpha or activation_beta for {name}")
        yield functools.partial(formula, **settings)


def _exactly(x: Tensor, *sizes: Tensor | int) -> Tensor:
    """`x`, with its sizes tied to these, so that inference sees that they are the same."""
    target = vector(*sizes)
    return x if x.shape is not None and list(x.shape) == target.facts.items else op.Reshape(x, target, allowzero=1)


def _stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *others = (op.Unsqueeze(part, [axis]) for part in parts)
    return op.Concat(first, *others, axis=axis) if others else first
