"""What the builders share: reading a corpus's files, and restoring the spelling of tokenised text."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from selfcond.concepts.concept import MAX_SENTENCES
from selfcond.concepts.folders import folder_entries, is_notice
from selfcond.concepts.tables import read_records
from selfcond.concepts.words import LONG_TEXT
from selfcond.errors import SelfcondError
from selfcond.io.delimited import normalise_header
from selfcond.io.reading import PathLike, excerpt, plain_spelling

# A corpus is tokenised if this share of its commas and full stops follow a space. The share is low, since
# only one class may be tokenised.
_TOKENISED_SHARE = 0.1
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


def files_in(paths: Iterable[PathLike]) -> Iterator[tuple[Path, bool]]:
    """Yield each file, and whether the user named it. Licences and READMEs in folders are skipped."""
    for path in map(Path, paths):
        if os.path.isdir(path):
            yield from ((file, False) for file in _walk(path))
        else:
            yield path, True


def read_cells(path: Path, columns: Sequence[str], blanks: bool = False) -> Iterator[list[str]]:
    """Yield each row's cells as text. A blank cell is refused unless `blanks` is set."""
    if len(set(map(normalise_header, columns))) < len(columns):
        raise SelfcondError(
            f"a column is named twice among {', '.join(columns)}; give each option a different column"
        )
    records = read_records(path, columns)
    for number, *values in records.rows:
        cells = []
        for column, value in zip(columns, values, strict=True):
            if isinstance(value, list | dict | bytes):
                raise SelfcondError(
                    f"{path}, {records.unit} {number}: the {column} is {excerpt(value)}; give one plain value"
                )
            cells.append("" if value is None or value != value else str(value))  # NaN is pandas' blank
        empty = [column for column, cell in zip(columns, cells, strict=True) if not cell.strip()]
        if len(empty) == len(cells):
            continue
        if empty and not blanks:
            raise SelfcondError(
                f"{path}, {records.unit} {number}: the {empty[0]} is blank; fill it in or remove the row"
            )
        yield cells


def check_size(sentences: int) -> None:
    if sentences > MAX_SENTENCES:
        raise SelfcondError(f"the corpus is past the limit of {MAX_SENTENCES:,} sentences; use a part of it")


def _walk(folder: Path) -> Iterator[Path]:
    for entry in folder_entries(folder):
        if entry.is_dir() and not entry.is_symlink():
            yield from _walk(entry)
        elif entry.is_file() and not is_notice(entry):
            yield entry


def detokenise(text: str) -> str:
    if len(text) > 2 * LONG_TEXT:  # This is not a sentence, and Moses would take minutes.
        return text
    text = " ".join(_PENN.get(token, token) for token in text.split())
    for pattern, joined in _JOINS:
        text = pattern.sub(joined, text)
    return _QUOTES.sub('"', _moses().detokenize(text.split(), unescape=False))


def normalise_texts(texts: Sequence[str], verbatim: bool = False) -> list[str]:
    """Strip the texts, and detokenise them if the corpus is tokenised. All are treated alike."""
    if verbatim:
        return list(texts)
    texts = [plain_spelling(text) for text in texts]
    whole = "\n".join(text[:1000] for text in texts[:: len(texts) // 10_000 + 1])
    if len(_LONE_STOP.findall(whole)) > _TOKENISED_SHARE * len(_STOP.findall(whole)):
        return [detokenise(text) for text in texts]
    return [text.strip() for text in texts]


@cache
def _moses() -> Any:
    from sacremoses import MosesDetokenizer  # It takes half a second to import.

    return MosesDetokenizer("en")
