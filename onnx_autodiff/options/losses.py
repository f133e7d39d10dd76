"""The kinds of loss, and their options."""

from typing import Annotated, TypedDict

from onnx_autodiff.options.declare import NOT_NEGATIVE, POSITIVE, WHOLE, Limit, Losses, Need, Numbers, Option, between

# Each has a formula in training/losses.py, and one of verify's own in verification/training/formulas.py.
LOSSES = (
    *("mse", "l1", "huber", "cross-entropy", "causal-lm", "bce", "kl", "cosine", "focal", "binary-focal", "dice"),
    *("binary-dice", "ctc", "contrastive", "sum", "mean"),
)
BALANCED = "balanced"
MEAN_AND_SUM = ("mean", "sum")

A_LOSS = Need("loss", "a loss. Give --loss KIND, or --loss NAME=mean for the model's own")

_WEIGHTS = Limit(f"numbers from 0 up, or {BALANCED}", lambda given: given == BALANCED or _are_weights(given))


def _are_weights(given: str | tuple[float, ...]) -> bool:
    return not isinstance(given, str) and any(given) and all(map(NOT_NEGATIVE.holds, given))


class LossOptions(TypedDict, total=False):
    loss: Annotated[
        Losses,
        Option(
            f"A term of the loss. KIND is an ONNX file, a function as FILE.py:NAME, or one of {', '.join(LOSSES)}.",
            "[OUTPUT=]KIND[*WEIGHT]",
            stored="loss",
        ),
    ]
    reduction: Annotated[
        str,
        Option(
            "How each term combines its elements.",
            default="mean",
            choices=MEAN_AND_SUM,
            needs=A_LOSS,
            stored="reduction",
        ),
    ]
    ignore_index: Annotated[
        int, Option("The label that counts for nothing.", default=-100, needs=A_LOSS, stored="ignore_index")
    ]
    label_smoothing: Annotated[
        float,
        Option(
            "The share of each label that is spread over all classes.",
            default=0.0,
            limit=between(0, 1),
            needs=A_LOSS,
            stored="label_smoothing",
        ),
    ]
    class_weights: Annotated[
        Numbers | None,
        Option(
            f"How much each class counts. finetune also takes {BALANCED}.",
            "F,F,...",
            limit=_WEIGHTS,
            needs=A_LOSS,
            stored="class_weights",
        ),
    ]
    focal_gamma: Annotated[
        float,
        Option(
            "How strongly focal discounts what is already right.",
            default=2.0,
            limit=NOT_NEGATIVE,
            needs=A_LOSS,
            stored="focal_gamma",
        ),
    ]
    temperature: Annotated[
        float | None,
        Option(
            "Divides the logits of kl, and the cosines of contrastive. Default: 1 and 0.05.",
            limit=POSITIVE,
            needs=A_LOSS,
            stored="temperature",
        ),
    ]
    blank: Annotated[
        int, Option("The class that is ctc's blank.", default=0, limit=WHOLE, needs=A_LOSS, stored="blank")
    ]
    teacher: Annotated[
        object,
        Option("A model whose outputs are the targets. The loss then defaults to mse.", "MODEL", stored="teacher"),
    ]
    class_axis: Annotated[
        int | None,
        Option("The output's axis of classes. Default: as the file shows.", needs=A_LOSS, stored="class_axis"),
    ]
    scores: Annotated[
        str | None,
        Option(
            "What the output holds. Default: as the file shows.",
            choices=("logits", "probabilities", "log-probabilities"),
            needs=A_LOSS,
            stored="scores",
        ),
    ]
    padding_mask: Annotated[
        str | None,
        Option(
            "The input whose zeros mark the padding, or with ~ its ones. Default: attention_mask.",
            "[~]NAME|none",
            needs=A_LOSS,
            stored="padding_mask",
        ),
    ]
