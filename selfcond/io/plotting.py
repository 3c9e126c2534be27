"""The one place that imports matplotlib. Figures are drawn without pyplot, so no display is needed."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.errors import SelfcondError
from selfcond.io.outputs import Output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 150
_CREATOR = "selfcond plot"
_CREATOR_FIELDS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}
_SIGNATURES = {  # Each format starts with these bytes, and names its creator like this.
    b"\x89PNG": f"tEXtSoftware\0{_CREATOR}",
    b"<?xml": f"<dc:title>{_CREATOR}</dc:title>",
    b"%PDF": f"/Creator ({_CREATOR})",
}
MAX_BYTES = 50_000_000


def _is_plot(path: Path) -> bool:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES)
    return any(data.startswith(start) and mark.encode() in data for start, mark in _SIGNATURES.items())


PLOT = Output("a plot", _is_plot)


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def check_plotting(path: str | os.PathLike[str] | None = None) -> None:
    """Refuse, before slow work, a plot that could not be drawn, or saved at `path`."""
    if not can_plot():
        raise SelfcondError("plots need matplotlib; install selfcond with the extra `plot`")
    if path is not None:
        _format(Path(path))
        PLOT.check(path)


def new_figure(width: float = 7.0, height: float = 4.0) -> Figure:
    """Return an empty figure of this size in inches. `figure.subplots(...)` gives its axes."""
    check_plotting()
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write the figure atomically, in the format that the suffix names."""
    kind = _format(Path(path))
    with PLOT.write(path) as partial:
        figure.savefig(partial, format=kind, dpi=DPI, metadata={_CREATOR_FIELDS[kind]: _CREATOR})


def literal(text: str) -> str:
    """Escape a user's text for a label, since matplotlib reads text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _format(path: Path) -> str:
    if (kind := path.suffix.lower().removeprefix(".")) not in _CREATOR_FIELDS:
        raise SelfcondError(f"cannot save a plot as {path}; end the name in .png, .svg or .pdf")
    return kind
