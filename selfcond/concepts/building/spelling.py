"""Tokenised text back in ordinary spelling, which is what a language model was trained on."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from selfcond.concepts.words import LONG_TEXT
from selfcond.io.reading import plain_spelling

TOKENISED_SHARE = (
    0.1  # of commas and full stops that stand alone; low, since one class alone may be tokenised
)

# Moses pairs quotes by counting them, which fails where a quotation runs over several sentences. The Penn
# Treebank's quotes show their direction, so they pass through Moses as these private characters.
_OPEN, _CLOSE = "\ue000", "\ue001"
_PENN = {"``": _OPEN, "''": _CLOSE, "`": "'", "-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]"}
_JOINS = [
    (re.compile(r"(?i)\b(can|won) n't\b"), r"\1't"),
    (re.compile(r"(?i) (n't)\b"), r"\1"),
    (re.compile(r" @([.,])@ "), r"\1"),  # WikiText's numbers
]
_QUOTES = re.compile(f"{_OPEN} ?| ?{_CLOSE}")
_STOP = re.compile(r"[.,](?!\S)")
_LONE_STOP = re.compile(r"(?<=[^.] )[.,](?!\S| \.)")  # not a spaced ellipsis


def detokenise(text: str) -> str:
    if len(text) > 2 * LONG_TEXT:  # no sentence, and it would take minutes
        return text
    text = " ".join(_PENN.get(token, token) for token in text.split())
    for pattern, joined in _JOINS:
        text = pattern.sub(joined, text)
    return _QUOTES.sub('"', _moses().detokenize(text.split(), unescape=False))


def respell(texts: Sequence[str], verbatim: bool = False) -> list[str]:
    """Stripped, and detokenised if the corpus is tokenised. All are treated alike, so no class stands out."""
    if verbatim:
        return list(texts)
    texts = [plain_spelling(text) for text in texts]
    whole = "\n".join(text[:1000] for text in texts[:: len(texts) // 10_000 + 1])
    if len(_LONE_STOP.findall(whole)) > TOKENISED_SHARE * len(_STOP.findall(whole)):
        return [detokenise(text) for text in texts]
    return [text.strip() for text in texts]


@cache
def _moses() -> Any:
    from sacremoses import MosesDetokenizer  # takes half a second

    return MosesDetokenizer("en")
