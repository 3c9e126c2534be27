"""The one place that reads users' text files, as editors and spreadsheets save them."""

import os
import re
import unicodedata
from itertools import islice

from selfcond.errors import SelfcondError
from selfcond.io.files import format_size

PathLike = str | os.PathLike[str]

MAX_BYTES = 500_000_000
MAX_ROWS = 10_000_000
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES)
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# Recognised only to be refused. Given every code page to choose from, the library misses Windows-1252.
LEGACY_ENCODINGS = ["mac-roman", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030"]

# Only a line feed ends a line: str.splitlines would also cut a sentence at U+0085, U+2028 or a form feed.
_FILLED_LINE = re.compile(r"^[^\S\n]*+\S.*", re.MULTILINE)
_GARBLED = re.compile("â€|Ã[¡-¿]")  # UTF-8's punctuation and accents, as Windows-1252 shows them


def suffix_of(path: PathLike) -> str:
    """The suffix that tells a file's kind, in lower case."""
    return os.path.splitext(path)[1].lower()


def read_text(path: PathLike, *, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, without a byte order mark and with every line ending as a line feed."""
    return decode_text(path, read_bytes(path, max_bytes=max_bytes))


def decode_text(path: PathLike, data: bytes) -> str:
    """`read_text` for bytes that came from `path`."""
    import chardet  # a run that reads no text file, such as the GPU check, does without it

    known = ENCODINGS + LEGACY_ENCODINGS
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=known, compat_names=False)[
        "encoding"
    ]
    if encoding not in ENCODINGS:
        looks = f"looks like {encoding} text" if encoding else "is binary, or text in an unknown encoding"
        raise SelfcondError(f"{path} {looks}; save it as UTF-8 text")
    try:
        text = data.decode(encoding).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise SelfcondError(f"{path} is cut or damaged at byte {error.start:,}; save it again") from error
    if encoding == "cp1252" and (garbled := _GARBLED.search(text)):
        line = text.count("\n", 0, garbled.start()) + 1
        raise SelfcondError(
            f"{path}, line {line}: this is UTF-8, but other bytes are not, so the file is cut or mixes two "
            "encodings; mend its accents and save it as UTF-8 text"
        )
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SelfcondError(
            f"{path}, line {line}: found a NUL byte, so the file is binary or damaged; save it as UTF-8 text"
        )
    if not text or text.isspace():
        raise SelfcondError(f"{path} is empty; check that it is the right file and was saved")
    return text


def read_bytes(path: PathLike, *, max_bytes: int = MAX_BYTES) -> bytes:
    """The content of a file or pipe of at most `max_bytes`."""
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so the read is bounded as well.
            if (
                os.fstat(file.fileno()).st_size <= max_bytes
                and len(data := file.read(max_bytes + 1)) <= max_bytes
            ):
                return data
    except OSError as error:
        raise SelfcondError(f"cannot read {path}: {error.strerror}; check the path") from error
    raise SelfcondError(f"{path} is larger than the limit of {format_size(max_bytes)}; use a part of it")


def read_lines(path: PathLike, *, max_bytes: int = MAX_BYTES, max_rows: int = MAX_ROWS) -> list[str]:
    """The lines that are not blank, verbatim apart from the line ending."""
    return [line for _, line in numbered_lines(path, read_text(path, max_bytes=max_bytes), max_rows)]


def numbered_lines(path: PathLike, text: str, max_rows: int = MAX_ROWS) -> list[tuple[int, str]]:
    """The lines of `text`, read from `path`, that are not blank, each with its number counted from 1."""
    lines: list[tuple[int, str]] = []
    number, position = 1, 0
    for found in islice(_FILLED_LINE.finditer(text), max_rows + 1):
        number += text.count("\n", position, found.start())
        position = found.end()
        lines.append((number, found.group()))
    check_row_count(path, len(lines), max_rows)
    return lines


def plain_spelling(text: str) -> str:
    """Accents composed and no-break spaces made spaces: either looks the same, and tokenises differently."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def check_row_count(path: PathLike, count: int, max_rows: int) -> None:
    if count > max_rows:
        raise SelfcondError(f"{path} has more rows than the limit of {max_rows:,}; use a part of it")


def excerpt(value: object, width: int = 60) -> str:
    """`value` quoted for a one-line message."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."
