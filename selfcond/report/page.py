"""The atlas's settings, and the one HTML file that holds its data, script and style."""

import base64
import hashlib
import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from selfcond.errors import check_number, check_whole
from selfcond.io.outputs import Output, head
from selfcond.io.reading import PathLike

MAX_SHOWN = 50
MAX_TOP = 10_000
SCRIPTS = ("elements.js", "charts.js", "views.js", "list.js")


@dataclass(frozen=True)
class Detail:
    """How much the atlas holds about each concept.

    Args:
        units: How many units are shown with their distributions and sentences.
        sentences: How many sentences are shown for each of those units.
        top: How many units count as experts when concepts are compared.
        held_out: The share of each class that is held out to test the best units.
        seed: Decides which sentences are held out.

    Example:
        atlas = build_atlas(model, tokenizer, concepts, Detail(units=3))
    """

    units: int = 5
    sentences: int = 3
    top: int = 100
    held_out: float = 0.3
    seed: int = 0

    def __post_init__(self) -> None:
        check_whole("units", self.units, 1, MAX_SHOWN)
        check_whole("sentences", self.sentences, 0, MAX_SHOWN)
        check_whole("top", self.top, 1, MAX_TOP)
        check_number("the held-out share", self.held_out, 0.05, 0.95)
        check_whole("seed", self.seed, 0, 2**64 - 1)


def _is_page(path: Path) -> bool:
    marks = b"<title>Atlas of experts</title>", b'<script id="atlas" type="application/json">{"version":'
    return all(mark in head(path) for mark in marks)


PAGE = Output("an atlas", _is_page)


def write_page(atlas: dict[str, Any], path: PathLike) -> None:
    """Save an atlas as a web page.

    Args:
        atlas: The result of `build_atlas`.
        path: The page's file. Only an earlier atlas is replaced.

    Example:
        write_page(build_atlas(model, tokenizer, concepts), "atlas.html")
    """
    style = _asset("page.css")
    script = '"use strict";\n' + "\n".join(map(_asset, SCRIPTS))
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    # Without a "<", no text can end the element that holds it.
    data = json.dumps(atlas, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    page = Template(_asset("page.html")).substitute(policy=policy, style=style, data=data, script=script)
    with PAGE.write(path) as partial:
        partial.write_bytes(page.encode())


def _asset(name: str) -> str:
    return (files("selfcond.report") / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
