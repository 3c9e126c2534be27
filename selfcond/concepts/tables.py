"""Reading named columns from CSV, TSV, .xlsx, JSON Lines, a JSON list or Parquet."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfcond.concepts.concept import MAX_SENTENCES
from selfcond.errors import SelfcondError
from selfcond.io.delimited import MissingColumnError, normalise_header, read_rows
from selfcond.io.outputs import open_parquet
from selfcond.io.reading import (
    JSON_SUFFIXES,
    check_row_count,
    check_unpacked_size,
    excerpt,
    numbered_lines,
    read_bytes,
    read_text,
    some,
    suffix_of,
)

MAX_FILE_BYTES = 250_000_000
# In JSON Lines, one object ends a line and another starts the next.
_JSON_LINES = re.compile(r"\s*+\{.*\}[^\S\n]*+\n\s*+\{")
# These keys of a JSON object are read from a concept's file, or from a file of examples.
_READ_KEYS = {"text", "label", "lemma", "sense", "sentences", "positive", "negative"}
_READ_KEYS |= {"prompt", "reply", "completion", "response", "messages", "role", "content"}


@dataclass(frozen=True)
class Columns:
    """The names of the columns of sentences and of labels, and the label of the positives.

    With `positive`, every other label is negative. Without it, labels are 1 and 0, or the like.

    Example:
        >>> given = ConceptSet("news.csv", Columns(label="topic", positive="sport"))
    """

    text: str = "text"
    label: str = "label"
    positive: str | float | None = None

    def __post_init__(self) -> None:
        for what, name in (("text", self.text), ("label", self.label)):
            if not isinstance(name, str) or not name.strip():
                raise SelfcondError(f"the {what} column is {excerpt(name)}; give a column's name")
        if normalise_header(self.text) == normalise_header(self.label):
            raise SelfcondError(
                f"the text and the label are both in the column {excerpt(self.text)}; give --text-column and "
                "--label-column different names"
            )
        if not isinstance(self.positive, str | int | float | None) or not str(self.positive).strip():
            raise SelfcondError(f"the positive label is {excerpt(self.positive)}; give one of the labels")


DEFAULT_COLUMNS = Columns()


@dataclass(frozen=True)
class Records:
    rows: Iterable[tuple[Any, ...]]  # (number, a cell for each column asked for)
    unit: str  # "line", "item" or "row"
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of columns that store class numbers


def read_records(path: Path, columns: Sequence[str]) -> Records:
    """Read some columns of a table. Any file that is not JSON or Parquet goes to `read_rows`."""
    columns = [normalise_header(name) for name in columns]
    if suffix_of(path) == ".parquet":
        return _read_parquet(path, columns)
    if suffix_of(path) not in JSON_SUFFIXES:
        table = read_rows(path, columns, max_bytes=MAX_FILE_BYTES, max_rows=MAX_SENTENCES)
        return Records(zip(table.lines, *(table.columns[name] for name in columns), strict=True), "line")
    data = load_json(path, columns)
    if not isinstance(data, Records):
        raise MissingColumnError(
            f"{path} is not a table; give objects with {_keys(columns)}, one on each line"
        )
    return data


@contextmanager
def naming_options(*roles: str) -> Iterator[None]:
    """Add to the error for a missing column the options that name it, such as --text-column for "text"."""
    try:
        yield
    except MissingColumnError as error:
        options = " and ".join(f"--{role}-column" for role in roles)
        arguments = ", ".join(f"{role}_column" for role in roles)
        raise SelfcondError(f"{error}, or name yours with {options} (in Python, {arguments})") from None


def load_json(path: Path, columns: Sequence[str]) -> Any:
    """Return `Records` if the file holds objects in a list or one per line, and otherwise its one value.

    The content decides, since tools write JSON Lines to .json files and lists to .jsonl files.
    """
    columns = [normalise_header(name) for name in columns]
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    if _JSON_LINES.match(text):
        lines = numbered_lines(path, text, MAX_SENTENCES)
        objects = ((number, _parse_json(line, path, number)) for number, line in lines)
        return Records(_cells(path, objects, columns, "line"), "line")
    data = _parse_json(text, path)
    if isinstance(data, dict) and all(name in data for name in columns):
        data = [data]  # JSON Lines of one line
    if not isinstance(data, list):
        return data
    check_row_count(path, len(data), MAX_SENTENCES)
    return Records(_cells(path, enumerate(data, 1), columns, "item"), "item")


def parquet_columns(path: Path) -> list[str]:
    """Return the names of a file's columns, or an empty list if it is not Parquet."""
    from pyarrow import ArrowException

    try:
        with open_parquet(path) as file:
            return list(file.schema_arrow.names)
    except (ArrowException, OSError):
        return []


def _read_parquet(path: Path, columns: Sequence[str]) -> Records:
    from pyarrow import ArrowException

    cells: list[list[object]] = [[] for _ in columns]
    try:
        with open_parquet(read_bytes(path, max_bytes=MAX_FILE_BYTES)) as file:
            schema = file.schema_arrow
            check_row_count(path, file.metadata.num_rows, MAX_SENTENCES)
            names = [_parquet_column(path, schema.names, name, columns) for name in columns]
            size = 0
            for batch in file.iter_batches(batch_size=1024, columns=names):
                size += batch.nbytes
                check_unpacked_size(path, size, MAX_FILE_BYTES)
                for column, name in zip(cells, names, strict=True):
                    column += batch[name].to_pylist()
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise SelfcondError(f"{path} is empty, cut short, damaged or not Parquet; write it again") from error
    class_names = {}
    for wanted, name, column in zip(columns, names, cells, strict=True):
        if classes := _class_names(schema.metadata, name):
            class_names[wanted] = classes
            named: dict[object, object] = {-1: None, **dict(enumerate(classes))}  # -1 means unlabelled
            column[:] = [named.get(cell, cell) if isinstance(cell, int) else cell for cell in column]
    return Records(zip(range(1, len(cells[0]) + 1), *cells, strict=True), "row", class_names)


def _class_names(metadata: dict[bytes, bytes] | None, column: str) -> list[str]:
    """Hugging Face datasets stores a `ClassLabel` as a number, and lists the names in the file's metadata."""
    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]
        if feature["_type"] == "ClassLabel":
            return list(map(str, feature["names"]))
    return []


def _parquet_column(path: Path, names: list[str], wanted: str, columns: Sequence[str]) -> str:
    found = [name for name in names if normalise_header(name) == wanted]
    if len(found) != 1:
        raise (SelfcondError if found else MissingColumnError)(
            f"{path} has {'more than one' if found else 'no'} {wanted} column (found {excerpt(names, 200)}); "
            f"give it one named {' and one named '.join(columns)}"
        )
    return found[0]


def _parse_json(text: str, path: Path, line: int | None = None) -> Any:
    """Parse a whole file, or the given line of one. Keys are normalised like headers."""
    where = f"{path}, line {line}" if line else str(path)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            cause = "more follows the JSON value; keep one value in the file, or one object on each line"
        elif error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            cause = "the JSON is cut short; complete it or save the file again"
        else:
            cause = f"invalid JSON at column {error.colno} ({error.msg.removesuffix(' at')}); fix it there"
        raise SelfcondError(f"{path}, line {line or error.lineno}: {cause}") from error
    except SelfcondError as error:
        raise SelfcondError(f"{where}: {error}") from None
    except (RecursionError, ValueError) as error:
        raise SelfcondError(
            f"{where}: the JSON nests too deeply or holds too long a number; fix it"
        ) from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a repeated key, which would silently replace sentences or a label."""
    fields: dict[str, Any] = {}
    for written, value in pairs:
        key = normalise_header(written)
        if key in fields and key in _READ_KEYS:
            raise SelfcondError(f"the key {key!r} appears twice in one object; keep one")
        fields[key] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _cells(
    path: Path, objects: Iterable[tuple[int, Any]], columns: Sequence[str], unit: str
) -> Iterator[tuple[Any, ...]]:
    for number, fields in objects:
        if not isinstance(fields, dict) or not all(name in fields for name in columns):
            found = f"the keys {some(list(fields), 20)}" if isinstance(fields, dict) else excerpt(fields)
            raise MissingColumnError(
                f"{path}, {unit} {number}: found {found}; give an object with {_keys(columns)}"
            )
        yield number, *(fields[name] for name in columns)


def _keys(columns: Sequence[str]) -> str:
    return " and ".join(f'"{name}"' for name in columns)
