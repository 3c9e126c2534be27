"""The page at /, as one document that may run only its own script and call only this server."""

import base64
import hashlib
from importlib.resources import files
from string import Template

SCRIPTS = ("api.js", "pane.js", "page.js")
POLICY = ("default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'")


def playground() -> tuple[str, dict[str, str]]:
    """The page and its headers."""
    parts = {"style": _asset("page.css"), "script": "\n".join(['"use strict";', *map(_asset, SCRIPTS)])}
    own = [
        f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
        for tag, code in parts.items()
    ]
    return Template(_asset("page.html")).substitute(parts), {
        "content-security-policy": "; ".join([*POLICY, *own])
    }


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
