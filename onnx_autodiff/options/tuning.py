"""The options of the commands that start from raw data."""

import codecs
import contextlib
from typing import Annotated, TypedDict

from onnx_autodiff.options.declare import COUNT, NOT_NEGATIVE, WHOLE, Limit, Option, PathLike, Settings, between
from onnx_autodiff.options.running import LoopOptions, ProviderOptions, TrainerOptions
from onnx_autodiff.options.transforms import ExplainOptions, GradOptions

TASKS = ("classify", "regress", "embed", "tag", "causal-lm", "seq2seq", "distill")
CLASSIFY, REGRESS, EMBED, TAG, CAUSAL_LM, SEQ2SEQ, DISTILL = TASKS
GENERATING = (CAUSAL_LM, SEQ2SEQ)
UNLABELLED = (EMBED, *GENERATING, DISTILL)


def _is_encoding(name: str) -> bool:
    with contextlib.suppress(LookupError):
        return isinstance(codecs.decode(b"", name), str)
    return False


class _FolderOptions(TypedDict, total=False):
    file: Annotated[
        str | None, Option("Which ONNX file of the folder. Default: model.onnx, or else the decoder.", "NAME")
    ]
    normalize: Annotated[
        str | None,
        Option("How pixels are scaled: imagenet, unit, symmetric, none, or as in 0.13/0.31.", "NAME|MEAN/STD"),
    ]
    image_size: Annotated[
        int | None, Option("The side of an image. Default: the model's, or 224.", limit=between(1, 8192))
    ]


class ShowingOptions(ExplainOptions, _FolderOptions, total=False):
    """The keywords of `explain` beside an image or a text."""

    class_index: Annotated[int | None, Option("The class to explain there. Default: the predicted one.", limit=WHOLE)]
    plot: Annotated[PathLike | None, Option("Draw the attribution over the image.", "FILE.png")]


class ExampleOptions(ShowingOptions, total=False):
    """These are apart, since they decide the type of `explain`'s result."""

    image: Annotated[PathLike | None, Option("Also run the written model on this picture.", "FILE")]
    text: Annotated[str | None, Option("Also run it on this text, and colour the tokens.", "TEXT")]


class DataOptions(_FolderOptions, total=False):
    task: Annotated[str | None, Option("What the model should do. Default: as the data shows.", choices=TASKS)]
    column: Annotated[Settings, Option("The column that has this role, such as text=body.", "ROLE=NAME")]
    encoding: Annotated[
        str | None,
        Option(
            "That of a text file. Default: Unicode.", "NAME", limit=Limit("an encoding, such as cp1252", _is_encoding)
        ),
    ]
    max_length: Annotated[
        int | None, Option("The most tokens of a text. Default: the model's limit.", limit=between(4, 10**6))
    ]
    language: Annotated[str | None, Option("The one that is spoken in the recordings, such as en.", "CODE")]
    batch_size: Annotated[int | None, Option("Examples in a step. Default: as fits the model.", limit=COUNT)]


class EvaluateOptions(DataOptions, ProviderOptions, total=False):
    """The keywords of `evaluate`."""

    threads: Annotated[int | None, Option("The number of threads. Default: all cores.", limit=between(1, 4096))]


class RecipeOptions(TypedDict, total=False):
    """Those of `fit` whose defaults follow from the job."""

    output: Annotated[PathLike | None, Option("The folder to write. Default: <stem>.tuned.", "FOLDER")]
    validation: Annotated[PathLike | None, Option("Held-out data. Default: a seeded tenth of the data.", "PATH")]
    epochs: Annotated[int | None, Option("The most passes over the data. Default: as fits the job.", limit=COUNT)]
    learning_rate: Annotated[float | None, Option("The peak rate. Default: as fits the job.", limit=NOT_NEGATIVE)]
    schedule: Annotated[str, Option("How the rate changes.", default="cosine", choices=("constant", "cosine"))]
    warmup: Annotated[
        int | None, Option("First raise the rate. Default: for a tenth of the run.", "STEPS", limit=WHOLE)
    ]
    metric: Annotated[str | None, Option("Keep the epoch that is best by this. Default: the task's own.", "NAME")]
    patience: Annotated[
        int | None, Option("Stop after N epochs that are no better. Default: as fits the job.", limit=COUNT)
    ]
    probe: Annotated[bool, Option("First fit a new head to the frozen features. Default: on.", default=True)]
    prepare_only: Annotated[bool, Option("Write the step model with its state, and do not train.")]


class FinetuneOptions(GradOptions, TrainerOptions, LoopOptions, RecipeOptions, DataOptions, total=False):
    """The keywords of `finetune`."""
