"""A bar chart of the speed ratios, as SVG."""

from html import escape
from math import log

from benchmarks.harness import Figure

_LABELS, _BARS, _ROW = 500, 330, 24
_LEAST = 0.25  # The ratio at which bars start.


def draw(figures: list[Figure]) -> str:
    ratios = [figure for figure in figures if figure.unit == "times" and figure.at_least]
    scale, height = _BARS / max(log(figure.value / _LEAST) for figure in ratios), _ROW * (len(ratios) + 2)
    title = "Times as fast, on a log scale; the tick is at 1"
    shapes = [f'<text x="{_LABELS}" y="22" font-weight="bold">{title}</text>']
    for row, figure in enumerate(ratios, 2):
        y, width, even = row * _ROW, max(log(figure.value / _LEAST), 0) * scale, log(1 / _LEAST) * scale
        shapes += [
            f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(figure.work)}</text>',
            f'<rect x="{_LABELS}" y="{y - 13}" width="{width:.0f}" height="17" fill="#3b7dd8"/>',
            f'<rect x="{_LABELS + even:.0f}" y="{y - 15}" width="2" height="21"/>',
            f'<text x="{_LABELS + max(width, even) + 8:.0f}" y="{y}">{figure.value:.3g}</text>',
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LABELS + _BARS + 60}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#222">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
