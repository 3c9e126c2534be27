"""The one place that reads users' text files, as editors and spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from selfcond.errors import SelfcondError

PathLike = str | os.PathLike[str]

MAX_BYTES = 500_000_000
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
DELIMITERS = ",\t;|"
MAX_TITLE_LINES = 50


@dataclass(frozen=True)
class Table:
    """The cells of a delimited file, as written, by column."""

    columns: dict[str, list[str]]  # keyed by normalise_header of the column's name
    lines: list[int]  # the line on which each row starts, counted from 1
    delimiter: str
    preamble: list[str]  # the lines above the header


def read_text(path: PathLike, *, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, without its byte order mark and with every line ending as a line feed."""
    data = Path(path).read_bytes()
    match = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS).best()
    if match is None:
        raise SelfcondError(f"{path} is not text; save it as UTF-8")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: PathLike, *, max_bytes: int = MAX_BYTES) -> list[str]:
    """The lines that are not blank, verbatim apart from the line ending."""
    return [line for line in read_text(path, max_bytes=max_bytes).split("\n") if line.strip()]


def normalise_header(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_rows(path: PathLike, required: Sequence[str], *, max_bytes: int = MAX_BYTES) -> Table:
    """The table under the first line that names every column in `required`."""
    lines = io.StringIO(read_text(path, max_bytes=max_bytes)).readlines()
    for start, line in enumerate(lines[:MAX_TITLE_LINES]):
        for delimiter in DELIMITERS:
            header = [normalise_header(cell) for cell in next(csv.reader([line], delimiter=delimiter))]
            if set(required) <= set(header):
                reader = csv.reader(lines[start + 1 :], delimiter=delimiter)
                rows = [(start + 1 + reader.line_num, row) for row in reader if any(row)]
                columns = {name: [row[i] for _, row in rows] for i, name in enumerate(header)}
                return Table(columns, [n for n, _ in rows], delimiter, lines[:start])
    raise SelfcondError(f"{path} has no header with the columns {', '.join(required)}; add one")
