"""Reading users' text files as editors and spreadsheets save them, and the lists that users give."""

import gzip
import inspect
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from selfcond.errors import SelfcondError
from selfcond.io.files import format_size

PathLike = str | os.PathLike[str]

MAX_BYTES = 500_000_000
MAX_ROWS = 10_000_000
MAX_WORD = 1000  # characters
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", *JSON_SUFFIXES)
SAMPLE_LINES = 2000

# Only a line feed ends a line: str.splitlines would also cut a sentence at U+0085, U+2028 or a form feed.
_FILLED_LINE = re.compile(r"^[^\S\n]*+\S.*", re.MULTILINE)
_BYTE_LINE = re.compile(rb"[^\r\n]+")
# Windows-1252 has its ellipsis, curly quotes, bullet and dashes at 0x85 and from 0x91 to 0x97.
_ASCII_AND_WINDOWS_PUNCTUATION = re.compile(rb"[\x00-\x7f\x85\x91-\x97]*+")
# Files that start like this are not plain text, whatever their names. All but the last would decode as text.
_NOT_PLAIN = {
    "rich text (RTF)": rb"\{\\rtf\d",
    "a web page or XML": rb"(?is)(<!--.*?-->\s*)?<(\?xml|!doctype|html|head|body|meta|table)[\s>]",
    "a saved mail or web archive": rb"MIME-Version:",
    "PDF or PostScript": rb"%PDF-\d\.\d[\r\n]|%!PS",
    "a Git LFS pointer to the real file": rb"version https://git-lfs",
    "a workbook, a Word file or a zip archive": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
}


def suffix_of(path: PathLike) -> str:
    """Return the suffix that shows a file's format. For `a.CSV.gz`, that is `.csv`."""
    return unpacked_name(path).suffix.lower()


def unpacked_name(path: PathLike) -> Path:
    """Return the path without any `.gz`."""
    path = Path(path)
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_text(path: PathLike, *, max_bytes: int = MAX_BYTES) -> str:
    """Read a plain text file. A byte order mark is removed, and every line ending becomes a line feed."""
    data = read_bytes(path, max_bytes=max_bytes)
    # This works for UTF-16 too.
    head = data[:4096].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    for kind, start in _NOT_PLAIN.items():
        if re.match(start, head):
            raise SelfcondError(f"{path} is {kind}, not plain text; save its text as plain UTF-8 text")
    return decode_text(path, data)


def decode_text(path: PathLike, data: bytes) -> str:
    """Decode bytes of plain text or markup that came from `path`."""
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
    if b"\0" not in data and b"\x1b$" not in data:  # UTF-16 and ISO-2022 would decode as UTF-8.
        with suppress(UnicodeDecodeError):
            return data.decode()
        if _ASCII_AND_WINDOWS_PUNCTUATION.fullmatch(data):  # chardet would often take it for Mac Roman.
            return data.decode("cp1252")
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
    """Refuse UTF-8 with a few invalid bytes, which chardet would take for a code page."""
    text = data.decode(errors="replace")
    stray, not_ascii = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    if not_ascii > 2 * stray:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise SelfcondError(
            f"{path}, line {line}: the file is UTF-8 except for a few bytes, so it is cut or mixes two "
            "encodings; fix its accents and save it as UTF-8 text"
        )


def read_bytes(path: PathLike, *, max_bytes: int = MAX_BYTES) -> bytes:
    """Read a file or pipe, and unpack it if it is gzipped. Neither size may exceed `max_bytes`."""
    content = io.BytesIO()
    try:
        with open(os.path.expanduser(path), "rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            source = gzip.GzipFile(fileobj=file) if packed else file
            size = os.fstat(file.fileno()).st_size  # A pipe has no size, so the read is bounded as well.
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
    """Return the lines that are not blank, verbatim apart from the line ending."""
    return [line for _, line in numbered_lines(path, read_text(path, max_bytes=max_bytes), max_rows)]


def numbered_lines(path: PathLike, text: str, max_rows: int = MAX_ROWS) -> list[tuple[int, str]]:
    """Return each line of `text` that is not blank with its number, from 1. `path` is for errors."""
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
    """Compose accents and replace no-break spaces, since texts that look the same should tokenise alike."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def is_unicode(text: str) -> bool:
    """Whether the text can be encoded. JSON and command lines can hold half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def check_row_count(path: PathLike, count: int, max_rows: int) -> None:
    if count > max_rows:
        raise SelfcondError(f"{path} has more rows than the limit of {max_rows:,}; use a part of it")


def check_unpacked_size(path: PathLike, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise SelfcondError(f"{path} unpacks past the limit of {format_size(max_bytes)}; use a part of it")


def some(names: Sequence[str], most: int = 4) -> str:
    """Join the first few `names` for a one-line message."""
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def excerpt(value: object, width: int = 60) -> str:
    """Quote and shorten `value` for a one-line message."""
    text = repr(value[:width] if isinstance(value, str) else value)
    return text if len(text) <= width else text[: width - 3] + "..."


def as_list(given: object, what: str, *, ordered: bool = True) -> list[Any]:
    """The items of a list, a column or any other iterable. A string or another single value is one item.

    A dict or a table is refused, because iterating over it gives its keys or the names of its columns. The
    order of a set changes between runs, so a set is refused if the order matters, and is otherwise sorted.
    """
    kind = type(given).__name__
    if isinstance(given, Mapping) or hasattr(given, "columns") or hasattr(given, "column_names"):
        raise SelfcondError(
            f"the {what} were given as a whole {kind}; give a list of them, such as one column or its values"
        )
    if isinstance(given, set | frozenset):
        if ordered:
            raise SelfcondError(f"the {what} were given as a {kind}, which has no order; give a list of them")
        return sorted(given, key=str)
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return [given]
    return list(given.to_pylist() if hasattr(given, "to_pylist") else given)  # Arrow wraps each of its items


def split_commas(text: str) -> list[str]:
    """`"a, b,,a"` gives `["a", "b", "a"]`."""
    return [item for item in map(str.strip, text.split(",")) if item]


def read_list(path: PathLike) -> list[str]:
    """Read a file with an item on each line.

    Trailing spaces are removed, because nobody sees them and they change what a model predicts next. A table
    is refused, since its header, quotes and other columns would be read as part of the items.
    """
    if suffix_of(path) in TABLE_SUFFIXES:
        raise SelfcondError(f"{path} is a table; give a text file with an item on each line and no header")
    return [line.rstrip() for line in read_lines(path)]


def word_list(given: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the distinct words, in order, of comma-separated strings or of files with such lines.

    A `Path` is always a file. A string is a file if it has the suffix of a text file or table, or if it names
    an existing file and is not a single word.
    """
    parts = as_list(given, "words", ordered=False)
    lines = [line for part in parts for line in (read_list(part) if _is_file(part) else [os.fspath(part)])]
    words = list(dict.fromkeys(split_commas(plain_spelling(",".join(lines)))))
    for word in words:
        check_word(word)
    return words


def check_word(word: str) -> None:
    if len(word) > MAX_WORD:
        raise SelfcondError(f"{excerpt(word)} is over {MAX_WORD:,} characters long; give words or phrases")


def _is_file(given: PathLike) -> bool:
    if not isinstance(given, str):
        return True
    if "," not in given and suffix_of(given) in (".txt", *TABLE_SUFFIXES):
        return True
    return not given.isalnum() and os.path.exists(os.path.expanduser(given))
