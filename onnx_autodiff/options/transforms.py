"""The options of the commands that write a model."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

from onnx_autodiff.errors import UsageError
from onnx_autodiff.options.callees import BackwardGraph
from onnx_autodiff.options.declare import (
    NOT_NEGATIVE,
    Limit,
    Need,
    Option,
    PathLike,
    Shapes,
    Sizes,
    between,
    changed,
    declared,
    filled,
    flag,
)
from onnx_autodiff.options.losses import BALANCED, LossOptions
from onnx_autodiff.options.optimizers import AN_OPTIMIZER, OptimizerOptions, check_optimizer
from onnx_autodiff.options.strategy import Strategy

TARGETS = ("onnxruntime", "webgpu", "openvino", "popart")  # Each is a folder in targets/. The first is the default.
METHODS = ("gradient", "gradcam", "integrated-gradients", "smoothgrad", "gradient-shap")
GRADIENT, GRADCAM, INTEGRATED, SMOOTHGRAD, SHAP = METHODS

_SHARE = Limit("more than 0 and less than 1", lambda share: 0 < share < 1)
_A_HEAD = Need("head", "--head. Give the number of outputs, or leave the option out")
_ADAPTERS = Need("lora", "--lora. Name the weights to adapt, or leave the option out")
_StraightThrough = Annotated[
    bool, Option("Let rounding, signs and quantizing pass the gradient on.", stored="straight_through")
]


class TargetOptions(TypedDict, total=False):
    target: Annotated[str, Option("The runtime to write for.", default=TARGETS[0], choices=TARGETS, stored="target")]


class SourceOptions(TargetOptions, total=False):
    """How a source is read, whatever is then derived from it."""

    opset: Annotated[
        int | None,
        Option(
            "The opset to write. Default: the source's, or 17 if that is higher.", limit=between(11, 28), stored="opset"
        ),
    ]
    dim: Annotated[Sizes, Option("Fix a symbolic size.", "NAME=N", stored="dim")]
    input_shape: Annotated[Shapes, Option("Fix an input's shape.", "NAME:2,3", stored="input_shape")]
    free_batch: Annotated[bool, Option("Make a batch of a fixed size symbolic.", stored="free_batch")]
    input: Annotated[
        Sequence[str], Option("Cut the graph here: this inner value becomes an input.", "VALUE", stored="input")
    ]
    dtype: Annotated[
        str | None,
        Option(
            "Compute in this type. Default: as the file does.",
            choices=("float64", "float32"),
            stored="dtype",
        ),
    ]
    rules: Annotated[
        Sequence[PathLike],
        Option("Run this file, which registers rules with ad.gradient_rule.", "FILE.py", stored="rules"),
    ]


class CalleeOptions(SourceOptions, total=False):
    callees: Annotated[
        Mapping[str, BackwardGraph] | None,
        Option(
            "Backward graphs for functions, by name, to use instead of deriving them.",
            is_python_only=True,
            stored="callees",
        ),
    ]


class _SelectionOptions(TypedDict, total=False):
    wrt: Annotated[
        Sequence[str],
        Option(
            "Differentiate by these weights, inputs or inner values. Default: @weights for grad and vjp, if the model "
            "has any, and otherwise @inputs.",
            "SELECTOR",
            stored="wrt",
        ),
    ]
    freeze: Annotated[Sequence[str], Option("Take these out of --wrt.", "SELECTOR", stored="freeze")]
    of: Annotated[
        Sequence[str],
        Option("The outputs or inner values to differentiate. Default: every float output.", "NAME", stored="of"),
    ]
    stop_gradient: Annotated[
        Sequence[str], Option("Treat these values as constants.", "SELECTOR", stored="stop_gradient")
    ]
    expose: Annotated[Sequence[str], Option("Return these inner values as outputs too.", "SELECTOR", stored="expose")]
    allow_zero: Annotated[
        bool, Option("Give zeros for a named --wrt that no gradient reaches, instead of refusing.", stored="allow_zero")
    ]
    straight_through: _StraightThrough
    weights: Annotated[
        str | None,
        Option(
            "Leave the differentiated weights in the file, or make them inputs with a state file. Default: embedded.",
            choices=("embedded", "inputs"),
            stored="weights",
        ),
    ]
    stitch: Annotated[
        str,
        Option(
            "Whether a subgraph's inner values are saved for the backward pass, or recomputed.",
            default=Strategy.SAFE_ADD_FWD_OUTPUTS.value,
            choices=[strategy.value for strategy in Strategy],
            stored="stitch",
        ),
    ]


class TyingOptions(TypedDict, total=False):
    untie: Annotated[
        Sequence[str], Option("Give each reader of these weights its own copy.", "SELECTOR", stored="untie")
    ]
    tie: Annotated[
        Sequence[str],
        Option("Keep these weights shared, though the exporter may have merged them.", "SELECTOR", stored="tie"),
    ]


class _EditOptions(TyingOptions, total=False):
    head: Annotated[
        int | None,
        Option("End in a fresh linear layer of N outputs, called logits.", limit=between(1, 2**24), stored="head"),
    ]
    head_from: Annotated[
        str | None,
        Option(
            "The value that it reads. Default: what the last layer read, or else the output.",
            "VALUE",
            needs=_A_HEAD,
            stored="head_from",
        ),
    ]
    head_pooling: Annotated[
        str | None,
        Option(
            "How that value's positions become one vector. Default: as fits the model.",
            choices=("mean", "first", "none"),
            needs=_A_HEAD,
            stored="head_pooling",
        ),
    ]
    add_dropout: Annotated[
        float | None,
        Option(
            "Drop this share of the values, where training usually did.",
            limit=_SHARE,
            needs=AN_OPTIMIZER,
            stored="add_dropout",
        ),
    ]
    requantize: Annotated[
        bool, Option("Train 8-bit weights too, as floats that export rounds again.", stored="requantize")
    ]
    lora: Annotated[
        Sequence[str], Option("Train low-rank adapters on these weights, which stay frozen.", "SELECTOR", stored="lora")
    ]
    lora_rank: Annotated[
        int, Option("The adapters' inner size.", default=8, limit=between(1, 4096), needs=_ADAPTERS, stored="lora_rank")
    ]
    lora_ranks: Annotated[
        Sizes,
        Option("Another rank for the adapters of these weights.", "SELECTOR=N", needs=_ADAPTERS, stored="lora_ranks"),
    ]
    lora_dropout: Annotated[
        float | None,
        Option("Drop this share of each adapter's input.", limit=_SHARE, needs=AN_OPTIMIZER, stored="lora_dropout"),
    ]
    adapter: Annotated[PathLike | None, Option("Train on from this adapter of PEFT's.", "FOLDER", stored="adapter")]
    lora_alpha: Annotated[
        float,
        Option(
            "An adapter counts alpha / rank times.",
            default=16.0,
            limit=NOT_NEGATIVE,
            needs=_ADAPTERS,
            stored="lora_alpha",
        ),
    ]


class _BatchedOptions(TypedDict, total=False):
    batched: Annotated[
        bool, Option("Give one block for each example, if the examples are independent.", stored="batched")
    ]


class JvpOptions(_SelectionOptions, SourceOptions, total=False):
    """The keywords of `jvp`."""


class HvpOptions(JvpOptions, LossOptions, total=False):
    """The keywords of `hvp`."""


class JacobianOptions(JvpOptions, _BatchedOptions, total=False):
    """The keywords of `jacobian`."""

    mode: Annotated[
        str,
        Option(
            "Sweep once for each element of --wrt (forward) or of --of (reverse). auto takes the fewer.",
            default="auto",
            choices=("auto", "forward", "reverse"),
            stored="mode",
        ),
    ]


class LaplacianOptions(HvpOptions, _BatchedOptions, total=False):
    """The keywords of `laplacian`."""


class HessianOptions(LaplacianOptions, total=False):
    """The keywords of `hessian`."""

    diagonal: Annotated[bool, Option("Give only the diagonal, shaped as the value.", stored="diagonal")]


class _CheckpointOptions(TypedDict, total=False):
    checkpoint: Annotated[
        Sequence[str],
        Option(
            "Keep only these activations, and recompute the others in the backward pass.",
            "auto|SELECTOR",
            stored="checkpoint",
        ),
    ]


class VjpOptions(JvpOptions, _CheckpointOptions, TyingOptions, CalleeOptions, total=False):
    """The keywords of `vjp`."""


class ExplainOptions(SourceOptions, total=False):
    """What the model that `explain` writes follows from."""

    method: Annotated[str, Option("How to attribute.", default=INTEGRATED, choices=METHODS, stored="method")]
    steps: Annotated[
        int, Option("The points on a path, or the noisy samples.", default=32, limit=between(1, 4096), stored="steps")
    ]
    noise: Annotated[
        float | None,
        Option(
            "The noise's deviation, as a share of each example's range. Default: 0.15 for smoothgrad, and else 0.",
            limit=NOT_NEGATIVE,
            stored="noise",
        ),
    ]
    layer: Annotated[str | None, Option("The feature map of gradcam. Default: the last.", "VALUE", stored="layer")]
    wrt: Annotated[
        Sequence[str],
        Option("Attribute to these. Default: the float inputs and the token ids.", "SELECTOR", stored="wrt"),
    ]
    of: Annotated[Sequence[str], Option("The scores to explain. Default: the logits.", "NAME", stored="of")]
    straight_through: _StraightThrough


class GradOptions(HvpOptions, OptimizerOptions, _EditOptions, _CheckpointOptions, CalleeOptions, total=False):
    """The keywords of `grad` and `inspect`."""

    per_sample: Annotated[bool, Option("Give each example's gradient, along a leading axis.", stored="per_sample")]
    compact_state: Annotated[
        bool,
        Option("Leave the slots that start at zero out of the state file.", needs=AN_OPTIMIZER, stored="compact_state"),
    ]


class SplitOptions(GradOptions, total=False):
    """`split` is apart, since it decides the type of `grad`'s result."""

    split: Annotated[bool, Option("Give a step as two models: the gradient, and the update (<stem>.update.onnx).")]


class Options(ExplainOptions, GradOptions, JacobianOptions, HessianOptions, total=False):
    """What the stages read. Every key is present, whichever of them the command takes."""


class ExportOptions(TypedDict, total=False):
    """The keywords of `export`."""

    weights: Annotated[
        str,
        Option(
            "Store the trained tensors in the file, or take them as inputs under the state's names.",
            default="embedded",
            choices=("embedded", "inputs"),
        ),
    ]


class FormatOptions(ExportOptions, total=False):
    """`format` is apart, since it decides the type of `export`'s result."""

    format: Annotated[
        str,
        Option(
            "Write a model, or only the adapters, in a folder for PEFT or for onnxruntime.",
            default="onnx",
            choices=("onnx", "peft", "onnx-adapter"),
        ),
    ]
    output: Annotated[PathLike | None, Option("The file to write, or the folder for adapters.", "PATH")]


TAKEN_BY: dict[str, type] = {
    "grad": GradOptions,
    "jvp": JvpOptions,
    "hvp": HvpOptions,
    "jacobian": JacobianOptions,
    "hessian": HessianOptions,
    "laplacian": LaplacianOptions,
    "vjp": VjpOptions,
    "explain": ExplainOptions,
}


def options_for(command: str, given: Mapping[str, object]) -> Options:
    options = filled(Options, given, TAKEN_BY[command])
    if options["teacher"] is not None:
        options["loss"] = options["loss"] or ("mse",)
    for option in changed(Options, options):
        if option.needs is not None and not options.get(option.needs.option):
            raise UsageError(f"{flag(option.name)} needs {option.needs.words}.")
    check_optimizer(options)
    if options["optimizer"] and options["weights"] == "embedded":
        raise UsageError("--optimizer makes the weights inputs. Leave out --weights embedded.")
    if options["per_sample"] and (options["optimizer"] or options["checkpoint"]):
        other = "--optimizer" if options["optimizer"] else "--checkpoint"
        raise UsageError(f"--per-sample does not go with {other}. Leave out one or the other.")
    if options["class_weights"] == BALANCED:
        raise UsageError(f"only finetune has the data for --class-weights {BALANCED}. Give a number for each class.")
    if options["lora_dropout"] and not (options["lora"] or options["adapter"]):
        raise UsageError(f"--lora-dropout needs {_ADAPTERS.words}.")
    for name in filter(options.get, ("add_dropout", "lora_dropout")):
        if options["dropout"] == "off":
            raise UsageError(f"{flag(name)} does not go with --dropout off. Leave out one or the other.")
        options["dropout"] = "on"
    if command == "explain":
        options["dropout"] = "off"
        _check_method(options)
    options["straight_through"] |= options["requantize"]
    if command not in ("grad", "vjp", "explain"):
        options["wrt"] = options["wrt"] or ("@inputs",)
    return options


def _check_method(options: Options) -> None:
    for name, methods in (
        ("layer", [GRADCAM]),
        ("noise", [SMOOTHGRAD, SHAP]),
        ("steps", [INTEGRATED, SMOOTHGRAD, SHAP]),
    ):
        if options.get(name) != declared(Options)[name].default and options["method"] not in methods:
            raise UsageError(f"{flag(name)} applies only to --method {' or '.join(methods)}. Leave it out.")
    if options["noise"] is None:
        options["noise"] = 0.15 * (options["method"] == SMOOTHGRAD)


def to_stored(command: str, options: Mapping[str, object]) -> dict[str, Any]:
    return {option.stored: options[name] for name, option in declared(TAKEN_BY[command]).items() if option.stored}


def from_stored(stored: Mapping[str, object]) -> Options:
    """Never `rules` or `callees`: a file's metadata must not name code to run."""
    names = declared(Options).keys() - {"rules", "callees"}
    return filled(Options, {name: stored.get(declared(Options)[name].stored or "") for name in names})
