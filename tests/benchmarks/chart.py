"""The chart of docs/performance.md."""

_LEFT, _UNIT, _ROW = 250, 200, 44
_SERIES = {"stock PyTorch": "#9bb8d3", "tuned PyTorch": "#1f5f99"}


def bar_chart(ratios):
    """An SVG, from our time over stock and over tuned PyTorch's, by workload."""
    bottom, parity = 56 + _ROW * len(ratios), _LEFT + _UNIT
    parts = ['<text x="10" y="22" font-weight="bold">Time of forward + backward, over that of</text>']
    for index, (name, colour) in enumerate(_SERIES.items()):
        parts.append(f'<rect x="{350 + 140 * index}" y="11" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{368 + 140 * index}" y="22">{name}</text>')
        for row, pair in enumerate(ratios.values()):
            top, width = 46 + _ROW * row + 16 * index, pair[index] * _UNIT
            parts.append(f'<rect x="{_LEFT}" y="{top}" width="{width:.0f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + width + 5:.0f}" y="{top + 12}">{pair[index]:.2f}</text>')
    parts += [f'<text x="10" y="{66 + _ROW * row}">{title}</text>' for row, title in enumerate(ratios)]
    parts.append(f'<path d="M{parity} 38V{bottom - 12}" stroke="#666" stroke-dasharray="3"/>')
    parts.append(f'<text x="{parity}" y="{bottom + 4}" text-anchor="middle">as fast</text>')
    font = 'font-family="sans-serif" font-size="13"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{bottom + 14}" {font}>'
    return "\n".join([header, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
