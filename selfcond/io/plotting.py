"""The one place that imports matplotlib. Figures are drawn without pyplot, so no display is needed."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.errors import SelfcondError
from selfcond.io.files import atomic_write, check_writable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")
DPI = 150


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def check_plotting(path: str | os.PathLike[str] | None = None) -> None:
    """Refuse, before slow work, a plot that could not be drawn, or saved at `path`."""
    if not can_plot():
        raise SelfcondError("plots need matplotlib; install selfcond with the extra `plot`")
    if path is not None:
        _format(Path(path))
        check_writable(Path(path))


def new_figure(width: float = 7.0, height: float = 4.0) -> Figure:
    """An empty figure, in inches. `figure.subplots(...)` gives its axes."""
    check_plotting()
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write the figure whole or not at all, in the format that the suffix names."""
    kind = _format(Path(path))
    with atomic_write(Path(path)) as partial:
        figure.savefig(partial, format=kind, dpi=DPI)


def literal(text: str) -> str:
    """A user's text as a label: matplotlib would read what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _format(path: Path) -> str:
    if (kind := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise SelfcondError(f"cannot save a plot as {path}; end the name in .png, .svg or .pdf")
    return kind
