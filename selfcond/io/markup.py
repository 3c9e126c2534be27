"""HTML for notebooks. All text is escaped."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence

from selfcond.io.printing import cell, printable

COLOUR = "230,120,20"  # This shows on light and dark themes.


def escape(text: str) -> str:
    return html.escape(printable(text).encode(errors="backslashreplace").decode())


def figure(*parts: str) -> str:
    """Wrap HTML parts in a div whose classes stop MathJax from reading dollar signs as formulas."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a table. The header is plain text, and the cells are HTML."""
    lines = [[f'<th style="text-align:left">{escape(name)}</th>' for name in header]]
    lines += [[f'<td style="text-align:left">{part}</td>' for part in row] for row in rows]
    return "<table>" + "".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"


def records(rows: Sequence[Mapping[str, object]]) -> str:
    return table(rows[0], ([escape(cell(value, 3)) for value in row.values()] for row in rows))


def shaded(pieces: Iterable[str], values: Iterable[float]) -> str:
    """Return the pieces with a background that is clear at a value of 0 and darkest at 1 or more."""
    spans = []
    for piece, value in zip(pieces, values, strict=True):
        shade = 0.0 if math.isnan(value) else 0.8 * min(max(value, 0.0), 1.0)
        style = f"background:rgba({COLOUR},{shade:.2f})"
        spans.append(f'<span title="{value:.2f}" style="{style}">{escape(piece)}</span>')
    return f'<span style="white-space:pre-wrap">{"".join(spans)}</span>'


def bars(heights: Mapping[str, float], ticks: Sequence[str]) -> str:
    """Return an SVG bar chart of heights from 0 to 1. A bar's name shows when the pointer is over it."""
    left, width, top, tall = 28, 600, 8, 100
    step, parts = width / len(heights), []
    for level in (0, 0.5, 1):
        y = top + tall * (1 - level)
        parts.append(f'<path d="M{left} {y}h{width}" stroke="grey" stroke-width="0.5"/>')
        parts.append(f'<text x="{left - 4}" y="{y + 4}" text-anchor="end">{level}</text>')
    for number, ((name, height), tick) in enumerate(zip(heights.items(), ticks, strict=True)):
        x, size = left + number * step, tall * min(max(height, 0), 1)
        parts.append(
            f'<rect x="{x:.1f}" y="{top + tall - size:.1f}" width="{0.85 * step:.1f}" height="{size:.1f}" '
            f'fill="rgb({COLOUR})"><title>{escape(name)}: {height:.3f}</title></rect>'
        )
        if tick:
            parts.append(f'<text x="{x:.1f}" y="{top + tall + 13}">{escape(tick)}</text>')
    size_and_font = f'width="{left + width + 12}" height="{top + tall + 18}" font-size="10"'
    return f'<svg role="img" {size_and_font} fill="currentColor">{"".join(parts)}</svg>'
