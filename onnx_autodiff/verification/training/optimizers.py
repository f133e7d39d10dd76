"""One step of training in float64, as PyTorch's manual and the LAMB paper state it. It shares no code with `grad`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from onnx_autodiff.graph.manifest import Role, Step, Transform
from onnx_autodiff.graph.tensors import Array

State = dict[str, Array]

GROWTH_INTERVAL = 2000
_SMALLEST_SCALE = 2.0**-16


@dataclass(frozen=True)
class Slots:
    """The part of `state` under one prefix: that of a weight, or `optimizer`."""

    state: State
    names: Mapping[str, str]
    prefix: str

    def __contains__(self, slot: str) -> bool:
        return f"{self.prefix}.{slot}" in self.names

    def __getitem__(self, slot: str) -> Array:
        return self.state[self.names[f"{self.prefix}.{slot}"]]

    def __setitem__(self, slot: str, value: Array | float) -> None:
        self.state[self.names[f"{self.prefix}.{slot}"]] = np.asarray(value)


def next_state(transform: Transform, step: Step, fed: Mapping[str, Array], rate: float) -> tuple[State, bool]:
    """The state that follows, and whether the step applies. `fed` also holds the gradients and observed statistics."""
    options, names = transform.options, transform.ports(Role.OPTIMIZER)
    state = {name: fed[name].astype(np.float64) for name in transform.ports(Role.NEXT)}
    gradients = {weight: fed[name].astype(np.float64) for weight, name in step.gradients.items()}
    observed = {statistic: fed[name] for statistic, name in step.statistics.items()}
    shared = Slots(state, names, "optimizer")
    applies = all(np.isfinite(x).all() for x in (*gradients.values(), *observed.values()))
    if "loss_scale" in shared:
        _adjust_scale(shared, applies)
    if not applies:
        return state, False
    state |= observed
    slots = {weight: Slots(state, names, weight) for weight in gradients}

    if (batches := options["accumulate"]) > 1:
        share = 1 / batches if options["reduction"] == "mean" else 1
        gradients = {weight: slots[weight]["grad"] + share * g for weight, g in gradients.items()}
        is_due = shared["accumulated"] + 1 == batches
        shared["accumulated"] = 0 if is_due else shared["accumulated"] + 1
        for weight, total in gradients.items():
            slots[weight]["grad"] = np.zeros_like(total) if is_due else total
        if not is_due:
            return state, True

    shared["step"] = shared["step"] + 1
    factor = -1.0 if step.hyperparameters["maximize"] else 1.0
    if options["clip_norm"] is not None:
        factor *= min(1, options["clip_norm"] / (np.sqrt(sum(np.vdot(g, g) for g in gradients.values())) + 1e-6))
    given = (text.rpartition("=") for text in options.get("rate_scale", ()))
    factors = {transform.ports(Role.WEIGHT).get(weight): float(factor) for weight, _, factor in given}
    spared = {name for weight, name in transform.ports(Role.WEIGHT).items() if weight in options["no_decay"]}
    for weight, g in gradients.items():
        h = SimpleNamespace(**step.hyperparameters, lr=rate * factors.get(weight, 1), t=int(shared["step"]))
        h.weight_decay *= weight not in spared
        state[weight] = OPTIMIZERS[options["optimizer"]](state[weight], factor * g, slots[weight], h)
    return state, True


def _adjust_scale(shared: Slots, applies: bool) -> None:
    streak = shared["growth_tracker"] + 1 if applies else 0
    if not applies:
        shared["loss_scale"] = max(float(shared["loss_scale"]) / 2, _SMALLEST_SCALE)
    elif streak == GROWTH_INTERVAL:
        shared["loss_scale"], streak = shared["loss_scale"] * 2, 0
    shared["growth_tracker"] = streak


def sgd(w: Array, g: Array, s: Slots, h: SimpleNamespace) -> Array:
    g = g + h.weight_decay * w
    if h.momentum:
        s["momentum_buffer"] = g if h.t == 1 else h.momentum * s["momentum_buffer"] + (1 - h.dampening) * g
        g = g + h.momentum * s["momentum_buffer"] if h.nesterov else s["momentum_buffer"]
    return np.asarray(w - h.lr * g)


def _moments(g: Array, s: Slots, h: SimpleNamespace) -> Array:
    beta1, beta2 = h.betas
    s["exp_avg"] = beta1 * s["exp_avg"] + (1 - beta1) * g
    s["exp_avg_sq"] = v = beta2 * s["exp_avg_sq"] + (1 - beta2) * g**2
    if getattr(h, "amsgrad", False):
        s["max_exp_avg_sq"] = v = np.maximum(s["max_exp_avg_sq"], v)
    return np.asarray(s["exp_avg"] / (1 - beta1**h.t) / (np.sqrt(v / (1 - beta2**h.t)) + h.eps))


def adam(w: Array, g: Array, s: Slots, h: SimpleNamespace) -> Array:
    return np.asarray(w - h.lr * _moments(g + h.weight_decay * w, s, h))


def adamw(w: Array, g: Array, s: Slots, h: SimpleNamespace) -> Array:
    return np.asarray(w - h.lr * (h.weight_decay * w + _moments(g, s, h)))


def lamb(w: Array, g: Array, s: Slots, h: SimpleNamespace) -> Array:
    r = _moments(g, s, h) + h.weight_decay * w
    trust = np.linalg.norm(w) / np.linalg.norm(r) if w.any() and r.any() else 1
    return np.asarray(w - h.lr * trust * r)


def adamax(w: Array, g: Array, s: Slots, h: SimpleNamespace) -> Array:
    g, (beta1, beta2) = g + h.weight_decay * w, h.betas
    s["exp_avg"] = beta1 * s["exp_avg"] + (1 - beta1) * g
    s["exp_inf"] = np.maximum(beta2 * s["exp_inf"], abs(g) + h.eps)
    return np.asarray(w - h.lr * s["exp_avg"] / ((1 - beta1**h.t) * s["exp_inf"]))


def adagrad(w: Array, g: Array, s: Slots, h: SimpleNamespace) -> Array:
    g = g + h.weight_decay * w
    s["sum"] = s["sum"] + g**2
    return np.asarray(w - h.lr / (1 + (h.t - 1) * h.lr_decay) * g / (np.sqrt(s["sum"]) + h.eps))


def rmsprop(w: Array, g: Array, s: Slots, h: SimpleNamespace) -> Array:
    g = g + h.weight_decay * w
    s["square_avg"] = v = h.alpha * s["square_avg"] + (1 - h.alpha) * g**2
    if h.centered:
        s["grad_avg"] = h.alpha * s["grad_avg"] + (1 - h.alpha) * g
        v = np.maximum(v - s["grad_avg"] ** 2, 0)
    change = g / (np.sqrt(v) + h.eps)
    if h.momentum:
        s["momentum_buffer"] = change = h.momentum * s["momentum_buffer"] + change
    return np.asarray(w - h.lr * change)


def adadelta(w: Array, g: Array, s: Slots, h: SimpleNamespace) -> Array:
    g = g + h.weight_decay * w
    s["square_avg"] = h.rho * s["square_avg"] + (1 - h.rho) * g**2
    change = np.sqrt(s["acc_delta"] + h.eps) / np.sqrt(s["square_avg"] + h.eps) * g
    s["acc_delta"] = h.rho * s["acc_delta"] + (1 - h.rho) * change**2
    return np.asarray(w - h.lr * change)


OPTIMIZERS: dict[str, Callable[[Array, Array, Slots, SimpleNamespace], Array]] = {
    optimizer.__name__: optimizer for optimizer in (sgd, adam, adamw, adamax, lamb, adagrad, rmsprop, adadelta)
}
