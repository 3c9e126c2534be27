"""The one place that reads users' text files, as editors and spreadsheets save them."""

import gzip
import inspect
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from selfcond.errors import SelfcondError
from selfcond.io.files import format_size

PathLike = str | os.PathLike[str]

MAX_BYTES = 500_000_000
MAX_ROWS = 10_000_000
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", *JSON_SUFFIXES)
SAMPLE_LINES = 2000

# Only a line feed ends a line: str.splitlines would also cut a sentence at U+0085, U+2028 or a form feed.
_FILLED_LINE = re.compile(r"^[^\S\n]*+\S.*", re.MULTILINE)
_BYTE_LINE = re.compile(rb"[^\r\n]+")
# How files start that are not sentences, whatever their names. All but the last are valid text.
_NOT_PLAIN = {
    "rich text (RTF)": rb"\{\\rtf\d",
    "a web page or XML": rb"(?is)(<!--.*?-->\s*)?<(\?xml|!doctype|html|head|body|meta|table)[\s>]",
    "a saved mail or web archive": rb"MIME-Version:",
    "PDF or PostScript": rb"%PDF-\d\.\d[\r\n]|%!PS",
    "a Git LFS pointer to the real file": rb"version https://git-lfs",
    "a workbook, a Word file or a zip archive": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
}


def suffix_of(path: PathLike) -> str:
    """The suffix that tells a file's kind: that of `a.CSV.gz` is `.csv`."""
    return unpacked_name(path).suffix.lower()


def unpacked_name(path: PathLike) -> Path:
    """The path less any `.gz`."""
    path = Path(path)
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_text(path: PathLike, *, max_bytes: int = MAX_BYTES) -> str:
    """A plain text file's text, without a byte order mark and with every line ending as a line feed."""
    data = read_bytes(path, max_bytes=max_bytes)
    head = data[:4096].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")  # in UTF-16 too
    for kind, start in _NOT_PLAIN.items():
        if re.match(start, head):
            raise SelfcondError(f"{path} is {kind}, not plain text; save its text as plain UTF-8 text")
    return decode_text(path, data)


def decode_text(path: PathLike, data: bytes) -> str:
    """The text in bytes that came from `path`, be it plain or markup."""
    text = plain_newlines(_decode(path, data).lstrip("\ufeff"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SelfcondError(
            f"{path}, line {line}: found a NUL byte, so the file is binary or damaged; save it as UTF-8 text"
        )
    if not text or text.isspace():
        raise SelfcondError(f"{path} is empty; check that it is the right file and was saved")
    return text


def _decode(path: PathLike, data: bytes) -> str:
    # UTF-8 is never left to a guess: chardet takes some of it for UTF-7, a code page or a picture.
    sample = data
    if b"\0" not in data and b"\x1b$" not in data:  # the marks of UTF-16 and ISO-2022, which pass for UTF-8
        with suppress(UnicodeDecodeError):
            return data.decode()
        # ASCII says nothing of a code page, and English lines would outvote a few Czech or Russian ones.
        lines = (found.group() for found in _BYTE_LINE.finditer(data))
        sample = b"\n".join(islice((line for line in lines if not line.isascii()), SAMPLE_LINES))
        _check_not_mixed(path, data)
    import chardet  # It is slow to import, and UTF-8 does not need it.

    # lm-eval holds chardet at version 6, which prefers supersets by default and has no option of this name.
    is_new = "prefer_superset" in inspect.signature(chardet.detect).parameters
    options: dict[str, Any] = {"prefer_superset": True} if is_new else {}
    if not (encoding := chardet.detect(sample, **options)["encoding"]):
        raise SelfcondError(f"{path} is binary, or text in an unknown encoding; save it as UTF-8 text")
    try:
        return data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        where = f" at byte {error.start:,}" if isinstance(error, UnicodeDecodeError) else ""
        raise SelfcondError(f"{path} is cut or damaged{where}; save it again as UTF-8 text") from error


def _check_not_mixed(path: PathLike, data: bytes) -> None:
    """A few stray bytes must not make a whole file of UTF-8 pass for a code page."""
    text = data.decode(errors="replace")
    stray, not_ascii = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    if not_ascii > 2 * stray:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise SelfcondError(
            f"{path}, line {line}: the file is UTF-8 except for a few bytes, so it is cut or mixes two "
            "encodings; fix its accents and save it as UTF-8 text"
        )


def read_bytes(path: PathLike, *, max_bytes: int = MAX_BYTES) -> bytes:
    """The content of a file or pipe, unpacked if it is gzip's, of at most `max_bytes` either way."""
    content = io.BytesIO()
    try:
        with open(os.path.expanduser(path), "rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            source = gzip.GzipFile(fileobj=file) if packed else file
            size = os.fstat(file.fileno()).st_size  # a pipe has none, so the read is bounded as well
            while size <= max_bytes and (chunk := source.read(1 << 20)):
                content.write(chunk)
                size = max(size, content.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SelfcondError(f"{path} is a gzip file that is cut short or damaged; copy it again") from error
    except OSError as error:
        raise SelfcondError(f"cannot read {path}: {error.strerror}; check the path") from error
    if packed:
        check_unpacked_size(path, size, max_bytes)
    if size > max_bytes:
        raise SelfcondError(f"{path} is larger than the limit of {format_size(max_bytes)}; use a part of it")
    return content.getvalue()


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


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def plain_spelling(text: str) -> str:
    """Accents composed and no-break spaces made spaces: either looks the same, and tokenises differently."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def check_row_count(path: PathLike, count: int, max_rows: int) -> None:
    if count > max_rows:
        raise SelfcondError(f"{path} has more rows than the limit of {max_rows:,}; use a part of it")


def check_unpacked_size(path: PathLike, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise SelfcondError(f"{path} unpacks past the limit of {format_size(max_bytes)}; use a part of it")


def some(names: Sequence[str], most: int = 4) -> str:
    """The first few of `names`, for a one-line message."""
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def excerpt(value: object, width: int = 60) -> str:
    """`value` quoted for a one-line message."""
    text = repr(value[:width] if isinstance(value, str) else value)
    return text if len(text) <= width else text[: width - 3] + "..."
