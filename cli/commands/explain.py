"""`onnx-autodiff explain`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_autodiff.options.tuning import ExampleOptions

from ..options import given
from ..render import plain, print_caveat, print_heading, print_line, print_rows, print_warnings
from .derive import print_result, verified, writing_command

if TYPE_CHECKING:
    from onnx_autodiff.api.explain import Explanation

_STRONGEST = 5


@writing_command("explain", ExampleOptions, "<stem>.explain.onnx")
def explain(model: Path, output: Path | None, verify: bool, as_json: bool, **options: Any) -> None:
    """Write MODEL with the attribution of its prediction. MODEL may be a folder, or a name on the Hugging Face hub."""
    from onnx_autodiff.api.explain import Explainer
    from onnx_autodiff.graph.outputs import check_destination
    from onnx_autodiff.graph.save import save

    if output is not None:
        check_destination(output, [model])
    explainer = Explainer(model, given(options))
    assert explainer.folder is not None
    shown = explainer.shown()
    print_warnings(explainer.summary.warnings)
    report = verified(explainer.source, explainer.model, options["rules"], as_json=as_json) if verify else None
    files = save(explainer.model, output or Path(f"{explainer.folder.stem}.explain.onnx"))
    files += [Path(options["plot"])] if options["plot"] else []
    print_result(explainer.summary, files, report, as_json=as_json, explanation=shown and _as_json(shown))
    if shown is not None and not as_json:
        _print_explanation(shown)
    print_caveat(None if as_json else options["target"])


def _as_json(shown: Explanation) -> dict[str, object]:
    tokens = None if shown.tokens is None else list(zip(shown.tokens, shown.attribution.tolist()))
    return {"class_index": shown.class_index, "label": shown.label, "gap": shown.gap, "tokens": tokens}


def _print_explanation(shown: Explanation) -> None:
    from rich.console import Console
    from rich.text import Text

    name = "" if shown.label == str(shown.class_index) else f" ({shown.label})"
    print_heading(f"Class {shown.class_index}{name}")
    if shown.gap is not None:
        print_line(f"The attribution adds up to {shown.attribution.sum():.3g}, with a gap of {shown.gap:.2g}.")
    if shown.tokens is not None:
        pairs = list(zip(shown.tokens, shown.attribution.tolist()))
        most = max(abs(number) for _, number in pairs) or 1
        Console().print(Text(" ").join(Text(plain(token), _style(number / most)) for token, number in pairs))
        strongest = sorted(pairs, key=lambda pair: -abs(pair[1]))[:_STRONGEST]
        print_rows((f"{number:+.3g}", token) for token, number in strongest)


def _style(share: float) -> str:
    """Orange speaks for the class, and blue against it."""
    colour = (255, 140, 0) if share > 0 else (60, 140, 255)
    return f"black on rgb({','.join(str(round(255 + (part - 255) * abs(share))) for part in colour)})"
