"""One file that holds the atlas's data, script and style, and may load nothing else."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from selfcond.io.outputs import Output, head
from selfcond.io.reading import PathLike

SCRIPTS = ("elements.js", "charts.js", "views.js", "list.js")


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
