"""The optimizers and their options, with PyTorch's names and defaults."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

from onnx_autodiff.errors import UsageError
from onnx_autodiff.options.declare import NOT_NEGATIVE, POSITIVE, Factors, Limit, Need, Option, between, changed, flag
from onnx_autodiff.options.losses import A_LOSS

_ADAM = {"learning_rate": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
# The options that each takes, with their defaults. Its formula is in training/optimizers.py, and verify has its own.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"learning_rate": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "adam": _ADAM | {"amsgrad": False},
    "adamw": _ADAM | {"amsgrad": False, "weight_decay": 0.01},
    "adamax": _ADAM | {"learning_rate": 2e-3},
    "lamb": _ADAM | {"eps": 1e-6, "weight_decay": 0.01},
    "adagrad": {"learning_rate": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10},
    "rmsprop": {"learning_rate": 1e-2, "alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False},
    "adadelta": {"learning_rate": 1.0, "rho": 0.9, "eps": 1e-6},
}
SLOTS = (
    *("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "sum", "square_avg", "grad_avg"),
    *("acc_delta", "grad"),
)
_COMMON = {"weight_decay": 0.0, "maximize": False}
_HYPERPARAMETERS = {name for defaults in (_COMMON, *OPTIMIZERS.values()) for name in defaults} - {"learning_rate"}

AN_OPTIMIZER = Need("optimizer", "--optimizer. Give one, or leave the option out")
_FRACTION, _BETAS = between(0, 1), Limit("at least 0 and less than 1", lambda betas: all(0 <= b < 1 for b in betas))


def _tuning(text: str, limit: Limit | None = None, metavar: str = "", *, stored: str) -> Option:
    takers = ", ".join(name for name, defaults in OPTIMIZERS.items() if stored in defaults)
    return Option(f"{text} For {takers}." if takers else text, metavar, limit=limit, needs=AN_OPTIMIZER, stored=stored)


class OptimizerOptions(TypedDict, total=False):
    """A hyperparameter that is None takes the optimizer's default."""

    optimizer: Annotated[
        str | None, Option("Write a whole training step.", choices=list(OPTIMIZERS), needs=A_LOSS, stored="optimizer")
    ]
    weight_decay: Annotated[
        float | None,
        Option(
            "How fast the weights shrink. Default: 0.01 for adamw and lamb, else 0.",
            limit=NOT_NEGATIVE,
            needs=AN_OPTIMIZER,
            stored="weight_decay",
        ),
    ]
    no_decay: Annotated[Sequence[str], _tuning("Spare these weights the decay.", None, "SELECTOR", stored="no_decay")]
    rate_scale: Annotated[
        Factors, _tuning("Multiply these weights' learning rate.", None, "SELECTOR=F", stored="rate_scale")
    ]
    maximize: Annotated[bool, _tuning("Climb the loss instead of descending it.", stored="maximize")]
    clip_norm: Annotated[
        float | None, _tuning("Limit the norm of all gradients together.", POSITIVE, stored="clip_norm")
    ]
    accumulate: Annotated[
        int,
        Option(
            "Update once for every N batches.",
            default=1,
            limit=between(1, 2**31 - 1),
            needs=AN_OPTIMIZER,
            stored="accumulate",
        ),
    ]
    betas: Annotated[
        tuple[float, float] | None, _tuning("How slowly the two averages move.", _BETAS, "B1,B2", stored="betas")
    ]
    eps: Annotated[float | None, _tuning("Keeps the divisor from zero.", NOT_NEGATIVE, stored="eps")]
    momentum: Annotated[float | None, _tuning("The share of velocity kept.", NOT_NEGATIVE, stored="momentum")]
    dampening: Annotated[float | None, _tuning("The share of gradient dropped.", _FRACTION, stored="dampening")]
    alpha: Annotated[float | None, _tuning("How slowly the average moves.", _FRACTION, stored="alpha")]
    rho: Annotated[float | None, _tuning("How slowly the averages move.", _FRACTION, stored="rho")]
    lr_decay: Annotated[float | None, _tuning("How fast the rate falls.", NOT_NEGATIVE, stored="lr_decay")]
    initial_accumulator_value: Annotated[
        float | None, _tuning("Where the sum of squares starts.", NOT_NEGATIVE, stored="initial_accumulator_value")
    ]
    nesterov: Annotated[bool, _tuning("Use Nesterov's momentum.", stored="nesterov")]
    amsgrad: Annotated[bool, _tuning("Divide by the largest average of squares so far.", stored="amsgrad")]
    centered: Annotated[bool, _tuning("Divide by the gradient's deviation, not its size.", stored="centered")]
    batchnorm: Annotated[
        str | None,
        Option(
            "Use and track each batch's statistics, or keep the stored ones. Default: train, with --optimizer.",
            choices=("train", "frozen"),
            stored="batchnorm",
        ),
    ]
    dropout: Annotated[
        str | None,
        Option("Whether Dropout nodes drop. Default: as the file says.", choices=("on", "off"), stored="dropout"),
    ]


def hyperparameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the optimizer, with its defaults filled in."""
    defaults = _COMMON | OPTIMIZERS[options["optimizer"]] if options["optimizer"] else {}
    return defaults | {name: given for name in defaults if (given := options.get(name)) is not None}


def check_optimizer(options: OptimizerOptions) -> None:
    taken = [name for name in hyperparameters(options) if name in _HYPERPARAMETERS]
    for name in (option.name for option in changed(OptimizerOptions, options)):
        if name in _HYPERPARAMETERS and name not in taken:
            raise UsageError(f"{options['optimizer']} has no {flag(name)}. It takes {', '.join(map(flag, taken))}.")
        if options.get(name) in ("train", "on") and not options["optimizer"]:
            raise UsageError(f"{flag(name)} needs {AN_OPTIMIZER.words}.")
    if options["nesterov"] and (not options["momentum"] or options["dampening"]):
        raise UsageError("--nesterov needs a --momentum, and no --dampening.")
