"""The options of the commands that run a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypedDict

from onnx_autodiff.options.declare import COUNT, NOT_NEGATIVE, POSITIVE, WHOLE, Option, PathLike, Settings, between
from onnx_autodiff.options.transforms import GradOptions, VjpOptions

CPU = "CPUExecutionProvider"

Arrays = Mapping[str, Any]  # By input name
StateLike = PathLike | Arrays
DataLike = PathLike | Arrays | Iterable[Arrays]


class ProviderOptions(TypedDict, total=False):
    provider: Annotated[str, Option("The onnxruntime execution provider.", "NAME", default=CPU)]
    provider_option: Annotated[Settings, Option("An option of that provider, such as device_id=1.", "KEY=VALUE")]


class FunctionOptions(VjpOptions, total=False):
    """The keywords of `Function`, and of the bridges to PyTorch and JAX."""

    threads: Annotated[int | None, Option("The number of threads. Default: all cores.", limit=between(1, 4096))]


class TrainerOptions(ProviderOptions, total=False):
    """The keywords of `Trainer`."""

    threads: Annotated[
        int | None, Option("Threads for each process. Default: its share of the cores.", limit=between(1, 4096))
    ]
    seed: Annotated[
        int | None,
        Option("Seeds Dropout, and fit's shuffling. Default: the state's seed, and 0.", limit=between(0, 2**31 - 1)),
    ]
    batch_axis: Annotated[
        Sequence[str], Option("The axis on which an input's examples lie. Default: as proven.", "INPUT=AXIS|none")
    ]


class LoopOptions(TypedDict, total=False):
    state: Annotated[StateLike | None, Option("The state to start from. Default: <stem>.state.safetensors.", "PATH")]
    shuffle: Annotated[bool, Option("Take the examples in a new order in each epoch. Default: on.", default=True)]
    checkpoint_every: Annotated[int | None, Option("Also write the state within an epoch.", "STEPS", limit=COUNT)]
    resume: Annotated[bool, Option("Go on from the output's checkpoint, if there is one.")]


class _FitChoices(TypedDict, total=False):
    """`finetune` has the same, with other defaults."""

    output: Annotated[PathLike | None, Option("The state file to write. It is also the checkpoint.", "PATH")]
    epochs: Annotated[int, Option("The number of passes over the data.", default=1, limit=COUNT)]
    batch_size: Annotated[
        int | None,
        Option("Examples in a step, over all processes. Default: 32, or the model's fixed size.", limit=COUNT),
    ]
    learning_rate: Annotated[
        float | None, Option("The size of the updates. Default: the optimizer's in PyTorch.", limit=NOT_NEGATIVE)
    ]
    schedule: Annotated[str, Option("How the rate changes.", default="constant", choices=("constant", "cosine"))]
    warmup: Annotated[int, Option("First raise the rate in a straight line.", "STEPS", default=0, limit=WHOLE)]
    validation: Annotated[
        DataLike | None, Option("Held-out data, which is measured first and after each epoch.", "PATH")
    ]
    metric: Annotated[str | None, Option("Keep the epoch that is best by this. Default: the last epoch.", "NAME")]
    patience: Annotated[
        int | None, Option("Stop after N epochs that are no better, by --metric or else the loss.", limit=COUNT)
    ]
    probe: Annotated[bool, Option("First fit a new head to the frozen features, by least squares.")]


class FitOptions(_FitChoices, LoopOptions, TrainerOptions, total=False):
    """The keywords of `fit`."""


class CheckOptions(ProviderOptions, total=False):
    data: Annotated[
        PathLike | Arrays | None,
        Option("Inputs, as an .npz file keyed by name or a test_data_set_0 folder. Any others are made up.", "PATH"),
    ]
    seed: Annotated[int, Option("Seeds the inputs, the directions and the random nodes.", default=0, limit=WHOLE)]
    rtol: Annotated[
        float | None,
        Option("The error allowed, relative to each gradient's norm. Default: 1e-3 in float32.", limit=POSITIVE),
    ]
    atol: Annotated[
        float | None,
        Option("The error allowed in each element on top of that. Default: scaled to the model.", limit=POSITIVE),
    ]
    device: Annotated[
        str | None,
        Option("Also run the model through PopART, which needs the Poplar SDK.", choices=("ipu-model", "ipu")),
    ]
    sdk_python: Annotated[PathLike | None, Option("The Python that has that SDK. Default: python3.8.", "PATH")]
    custom_ops: Annotated[Sequence[PathLike], Option("Load this library of onnxruntime kernels.", "LIBRARY")]
    strict: Annotated[bool, Option("Be inconclusive even about a branch that your data or sizes ruled out.")]
    junit: Annotated[PathLike | None, Option("Write a JUnit XML report.", "PATH")]


class VerifyOptions(CheckOptions, GradOptions, total=False):
    """The keywords of `verify`. Those of `grad` apply if it has to derive the model itself."""
