"""A bar chart of the speed ratios, as SVG."""

from html import escape

from benchmarks.harness import Figure

_LABELS, _BARS, _ROW = 430, 330, 24


def draw(figures: list[Figure]) -> str:
    ratios = [figure for figure in figures if figure.unit == "times" and figure.at_least]
    scale, height = _BARS / max(figure.value for figure in ratios), _ROW * (len(ratios) + 2)
    shapes = [f'<text x="{_LABELS}" y="22" font-weight="bold">Times as fast; the tick is the target</text>']
    for row, figure in enumerate(ratios, 2):
        y, width, target = row * _ROW, figure.value * scale, (figure.at_least or 0) * scale
        colour = "#3b7dd8" if figure.met else "#d9822b"
        shapes += [
            f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(figure.work)}</text>',
            f'<rect x="{_LABELS}" y="{y - 13}" width="{width:.0f}" height="17" fill="{colour}"/>',
            f'<rect x="{_LABELS + target:.0f}" y="{y - 15}" width="2" height="21"/>',
            f'<text x="{_LABELS + max(width, target) + 8:.0f}" y="{y}">{figure.value:.3g}</text>',
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LABELS + _BARS + 60}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#222">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
