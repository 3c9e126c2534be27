"""Progress bars, on stderr."""

import sys

from tqdm import tqdm


def progress_bar(label: str, total: int, unit: str, show: bool | None) -> tqdm:
    """`show=None` draws the bar only on a terminal. In a log it is redrawn seldom."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=total >= 10_000,
        disable=not (terminal if show is None else show),
        mininterval=0.1 if terminal else 10,
    )
