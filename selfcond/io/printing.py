"""Output for the terminal: tables, columns of text and progress bars."""

import re
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TextIO

from tqdm import tqdm

LEGEND_WIDTH = 100


def printable(text: str) -> str:
    """Escape control characters, which a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found.group())[1:-1], text)


def print_table(rows: Sequence[Mapping[str, object]], title: str = "", digits: int = 4) -> None:
    """Print rows that have the same keys under a header. Numbers have `digits` decimals."""
    if title:
        print(f"\n{printable(title)}\n")
    columns = []
    for name, first in rows[0].items():
        cells = [name, *(cell(row[name], digits) for row in rows)]
        align = str.ljust if isinstance(first, str) else str.rjust
        width = max(map(len, cells))
        columns.append([align(text, width) for text in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip(), flush=True)


def print_legend(terms: Mapping[str, str], file: TextIO | None = None) -> None:
    """Explain the columns or labels of the table above. Each term gets a sentence or two beside it."""
    width = max(map(len, terms))
    print(file=file)
    for term, about in terms.items():
        first = f"  {term:{width}}  "
        wrapper = textwrap.TextWrapper(LEGEND_WIDTH, first, " " * len(first), break_on_hyphens=False)
        print(printable(wrapper.fill(about)), file=file, flush=True)


def counted(count: int, noun: str) -> str:
    """Return "1 concept" or "2,000 concepts"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def cell(value: object, digits: int) -> str:
    if not isinstance(value, float):
        return "-" if value is None else printable(str(value))
    return f"{value:.1e}" if 0 < abs(value) < 1e-4 else f"{value:.{digits * (abs(value) < 1000)}f}"


def print_columns(columns: Sequence[tuple[str, Sequence[str]]]) -> None:
    """Print each column's title and texts side by side."""
    width = max(20, (shutil.get_terminal_size((110, 0)).columns + 3) // len(columns) - 3)
    for texts in zip(*([title, *texts] for title, texts in columns), strict=True):
        for line in zip_longest(*(_wrap(text, width) for text in texts), fillvalue=""):
            print(" | ".join(part.ljust(width) for part in line).rstrip())
        print("-+-".join(["-" * width] * len(columns)))


def _wrap(text: str, width: int) -> list[str]:
    """Wrap a text to the width, and keep its own line breaks."""
    return [part for line in printable(text).split("\n") for part in textwrap.wrap(line, width) or [""]]


def progress_bar(label: str, total: int, unit: str, show: bool | None) -> tqdm:
    """Return a progress bar. With `show=None` it shows only on a terminal. In a log it updates rarely."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=total >= 10_000,
        disable=not (terminal if show is None else show),
        mininterval=0.1 if terminal else 10,
    )
