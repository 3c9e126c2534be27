"""The one place that imports matplotlib. Figures are drawn without pyplot, so no display is needed."""

from __future__ import annotations

import os
import struct
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.errors import SelfcondError
from selfcond.io.outputs import Output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 150
MAKER = "selfcond plot"
MAKER_FIELDS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}
MARKS = {  # how each format starts, and how it names the maker
    b"\x89PNG": f"tEXtSoftware\0{MAKER}",
    b"<?xml": f"<dc:title>{MAKER}</dc:title>",
    b"%PDF": f"/Creator ({MAKER})",
}
# Plots of version 0.1.0 name only matplotlib as their maker. They are told by their sizes, or by a label.
UNMARKED_PIXELS = ((1050, 975), (540, 465), (945, 465), (1350, 465))
UNMARKED_MARKS = (
    "/MediaBox [ 0 0 504 468 ]",
    "<!-- forced units, k (dashed: the most that counts as fluent) -->",
)
MAX_BYTES = 50_000_000


def _is_plot(path: Path) -> bool:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES)
    if any(data.startswith(start) and mark.encode() in data for start, mark in MARKS.items()):
        return True
    if b"Matplotlib v" not in data:
        return False
    if not data.startswith(b"\x89PNG"):
        return any(mark.encode() in data for mark in UNMARKED_MARKS)
    resolution = b"pHYs" + struct.pack(">I", round(DPI / 0.0254))  # in pixels a metre
    return resolution in data and struct.unpack(">II", data[16:24]) in UNMARKED_PIXELS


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
    """An empty figure, in inches. `figure.subplots(...)` gives its axes."""
    check_plotting()
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write the figure whole or not at all, in the format that the suffix names."""
    kind = _format(Path(path))
    with PLOT.write(path) as partial:
        figure.savefig(partial, format=kind, dpi=DPI, metadata={MAKER_FIELDS[kind]: MAKER})


def literal(text: str) -> str:
    """A user's text as a label: matplotlib would read what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _format(path: Path) -> str:
    if (kind := path.suffix.lower().removeprefix(".")) not in MAKER_FIELDS:
        raise SelfcondError(f"cannot save a plot as {path}; end the name in .png, .svg or .pdf")
    return kind
