"""The one place that imports matplotlib. Figures are drawn without pyplot, so no display is needed."""

from __future__ import annotations

import os
import zlib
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
# Plots of version 0.1.0 name only matplotlib as their maker. They are told by a label, or else by their size
# together with a colour that is not among matplotlib's own.
UNMARKED_LABEL = b"<!-- forced units, k (dashed: the most that counts as fluent) -->"
UNMARKED_PIXELS = ((1050, 975), (540, 465), (945, 465), (1350, 465))
UNMARKED_PAGE = b"/MediaBox [ 0 0 504 468 ]"
BLUE, BLUE_IN_PDF = (0, 114, 178), b"0 0.4470588235 0.6980392157"
MAX_BYTES = 50_000_000


def _is_plot(path: Path) -> bool:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES)
    if any(data.startswith(start) and mark.encode() in data for start, mark in MARKS.items()):
        return True
    if b"Matplotlib v" not in data:
        return False
    if UNMARKED_PAGE in data:
        drawing = zlib.decompressobj().decompress(data.partition(b"stream\n")[2], MAX_BYTES)
        return BLUE_IN_PDF in b" ".join(drawing.split())
    if not data.startswith(b"\x89PNG"):
        return UNMARKED_LABEL in data
    from PIL import Image  # matplotlib's own dependency

    with Image.open(path) as image:
        if image.size not in UNMARKED_PIXELS or round(image.info["dpi"][0]) != DPI:
            return False
        return any(colour == BLUE for _, colour in image.convert("RGB").getcolors(1 << 24) or ())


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
