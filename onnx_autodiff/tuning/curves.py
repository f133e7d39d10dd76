"""A picture of a run: one chart for the losses, and one for each other metric."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from xml.sax.saxutils import escape

from onnx_autodiff.runtime.fit import Fitted
from onnx_autodiff.runtime.metrics import LOSS

_WIDTH, _HEIGHT = 340, 270  # Of each chart
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 320, 56, 220
_COLOURS = {"validation": "#1f66b0", "training": "#d9771c"}

Curve = dict[int, float]  # By epoch


def curves_svg(fitted: Fitted) -> str:
    measured = {0: fitted.before, **{epoch.number: epoch.metrics for epoch in fitted.epochs}}
    charts = {
        name: {"validation": {at: x[name] for at, x in measured.items() if name in x}} for name in fitted.kept.metrics
    }
    charts[LOSS]["training"] = {epoch.number: epoch.loss for epoch in fitted.epochs if epoch.loss is not None}
    marks = ("".join(_chart(name, curves, len(fitted.epochs), fitted.kept.number)) for name, curves in charts.items())
    drawn = (f'<g transform="translate({index * _WIDTH})">{chart}</g>' for index, chart in enumerate(marks))
    size = f'width="{_WIDTH * len(charts)}" height="{_HEIGHT}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
    ]
    return "\n".join([*lines, *drawn, "</svg>\n"])


def _chart(name: str, curves: Mapping[str, Curve], epochs: int, kept: int) -> Iterator[str]:
    curves = {label: {at: y for at, y in curve.items() if math.isfinite(y)} for label, curve in curves.items()}
    ticks = _ticks(max((y for curve in curves.values() for y in curve.values()), default=1))

    def x(epoch: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * epoch / epochs, 1)

    def y(number: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * max(number, 0) / ticks[-1], 1)

    yield _text(_LEFT, 22, name, 'font-weight="bold" font-size="14"')
    for tick in ticks:
        yield f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>' + _text(
            _LEFT - 6, y(tick) + 4, f"{tick:.4g}", 'text-anchor="end"'
        )
    for epoch in range(0, epochs + 1, max(int(_ticks(epochs)[1]), 1)):
        yield _text(x(epoch), _BOTTOM + 17, str(epoch), 'text-anchor="middle"')
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, f"epoch ({kept} is kept)", 'text-anchor="middle"')
    yield f'<path d="M{x(kept)} {_TOP}V{_BOTTOM}" stroke="#777" stroke-dasharray="3"/>'
    for index, (label, curve) in enumerate(curves.items()):
        colour, points = _COLOURS[label], [(x(at), y(number)) for at, number in curve.items()]
        yield _text(_LEFT + 80 * index, 42, label, f'fill="{colour}"')
        path = " ".join(f"{a},{b}" for a, b in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points if epochs <= 20)


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 up to it."""
    highest = highest if highest > 0 else 1
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(factor * power for factor in (1, 2, 5, 10) if 5 * factor * power >= highest * (1 - 1e-9))
    return [step * index for index in range(math.ceil(highest / step - 1e-9) + 1)]


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape("".join(filter(str.isprintable, text)))}</text>'
