"""Writes docs/operators.md from the rule table."""

from collections import defaultdict

import onnx_autodiff as ad
from onnx_autodiff.graph.schemas import NEWEST_OPSET, OLDEST_OPSET
from tests.support.models import ROOT

PATH = ROOT / "docs" / "operators.md"
COMMAND = "python -m tests.rules.operator_page"

INTRODUCTION = f"""\
# Operators

<!-- Generated from the rule table. Do not edit. -->

These are the operators of opsets {OLDEST_OPSET} to {NEWEST_OPSET}, and those of other domains that onnx-autodiff knows.
`onnx-autodiff ops` prints the same list, and `onnx-autodiff inspect MODEL` tells what blocks a gradient in your model.
[Conventions](conventions.md) says what happens at kinks, ties and singular points.

After adding a rule, write this page anew with `{COMMAND}`.
"""
SECTIONS = {
    "rule": ("With a rule", "The operator stays in the model, and its gradient is added."),
    "expanded": ("Expanded", "Where a gradient must pass, the operator is replaced by common ones."),
    "stitched": ("With subgraphs", "Each subgraph gets a backward graph."),
    "no derivative": ("No derivative", "No gradient passes, and that is not an error."),
    "refused": ("Refused", "If a gradient would have to pass, `grad` stops and names the remedy."),
    "missing": ("Missing", "These need a rule of your own."),
}


def render():
    groups = {status: defaultdict(list) for status in SECTIONS}
    for info in ad.ops():
        domain, _, name = info.operator.rpartition(".")
        groups[info.status][domain or "ai.onnx", info.note].append(name)
    return INTRODUCTION + "".join(_section(*SECTIONS[status], rows) for status, rows in groups.items() if rows)


def _section(title, meaning, groups):
    rows = [["Domain", "Operators", "Each one"], ["---"] * 3]
    rows += [[f"`{domain}`", ", ".join(names), note] for (domain, note), names in groups.items()]
    columns = 3 if any(note for _, note in groups) else 2
    return f"\n## {title}\n\n{meaning}\n\n" + "".join(f"| {' | '.join(row[:columns])} |\n" for row in rows)


if __name__ == "__main__":
    PATH.write_text(render())
