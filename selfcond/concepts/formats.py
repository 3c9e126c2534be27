"""One reader for each kind of concept file."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from selfcond.concepts.concept import MAX_SENTENCES, Concept
from selfcond.concepts.labels import split_classes
from selfcond.errors import SelfcondError
from selfcond.files import format_size
from selfcond.reading import (
    check_row_count,
    excerpt,
    normalise_header,
    numbered_lines,
    read_bytes,
    read_lines,
    read_rows,
    read_text,
)

MAX_FILE_BYTES = 250_000_000
COLUMNS = ("text", "label")

_CLASS_SUFFIX = re.compile(r"(?i)(?:^|[ ._-])pos(?:itives?)?$")
_JSON_LINES = re.compile(r"\s*+\{.*\}[^\S\n]*+\n\s*+\{")  # one object ends a line and another starts the next


def read_json(path: Path) -> Concept:
    """ml-selfcond's object, or objects with `text` and `label`, in a list or one a line.

    The content decides, since tools write JSON Lines to .json files and lists to .jsonl files.
    """
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    if _JSON_LINES.match(text):
        lines = numbered_lines(path, text, MAX_SENTENCES)
        records = ((number, _parse_json(line, path, number)) for number, line in lines)
        return _concept(path, path.stem, *split_classes(path, _records(path, records, "line")))
    data = _parse_json(text, path)
    if isinstance(data, dict) and "text" in data and "label" in data:
        data = [data]  # JSON Lines of one line
    if isinstance(data, list):
        check_row_count(path, len(data), MAX_SENTENCES)
        rows = _records(path, enumerate(data, 1), "item")
        return _concept(path, path.stem, *split_classes(path, rows, "item"))
    sentences = data.get("sentences") if isinstance(data, dict) else None
    if not isinstance(sentences, dict):
        raise SelfcondError(
            f'{path} is not a concept: it needs {{"sentences": {{"positive": [...], "negative": [...]}}}}, '
            'or a list of {"text": ..., "label": ...}'
        )
    if unknown := sorted(sentences.keys() - {"positive", "negative"}):
        raise SelfcondError(f'{path}: unknown label {excerpt(unknown[0])}; use "positive" and "negative"')
    return _concept(
        path,
        data.get("concept") or path.stem,
        sentences.get("positive", []),
        sentences.get("negative", []),
        data.get("group") or "",
        data.get("source") or "",
    )


def read_delimited(path: Path) -> Concept:
    table = read_rows(path, COLUMNS, max_bytes=MAX_FILE_BYTES, max_rows=MAX_SENTENCES)
    rows = zip(table.lines, table.columns["text"], table.columns["label"], strict=True)
    return _concept(path, path.stem, *split_classes(path, rows))


def read_parquet(path: Path) -> Concept:
    import pyarrow as pa  # slow to import, and no other format needs it
    import pyarrow.parquet as pq

    texts: list[object] = []
    labels: list[object] = []
    try:
        file = pq.ParquetFile(pa.BufferReader(read_bytes(path, max_bytes=MAX_FILE_BYTES)))
        check_row_count(path, file.metadata.num_rows, MAX_SENTENCES)
        text, label = (_parquet_column(path, file.schema_arrow.names, name) for name in COLUMNS)
        size = 0
        for batch in file.iter_batches(batch_size=1024, columns=[text, label]):
            size += batch.nbytes
            if size > MAX_FILE_BYTES:
                raise SelfcondError(
                    f"{path} unpacks past the limit of {format_size(MAX_FILE_BYTES)}; use a part of it"
                )
            texts += batch[text].to_pylist()
            labels += batch[label].to_pylist()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SelfcondError(f"{path} is empty, cut short, damaged or not Parquet; write it again") from error
    rows = zip(range(1, len(texts) + 1), texts, labels, strict=True)
    return _concept(path, path.stem, *split_classes(path, rows, "row"))


def read_pair(positives: Path, negatives: Path) -> Concept:
    """Two text files, named after the first less any "positive", or else after its folder."""
    for path in (positives, negatives):
        if path.suffix.lower() in READERS:
            raise SelfcondError(
                f"{path} is not plain text: a pair of files holds a sentence a line, so save it as .txt, "
                "or give it alone if it is a whole concept"
            )
    classes = [
        read_lines(p, max_bytes=MAX_FILE_BYTES, max_rows=MAX_SENTENCES) for p in (positives, negatives)
    ]
    name = _CLASS_SUFFIX.sub("", positives.stem) or positives.parent.resolve().name.lstrip(".") or "concept"
    return _concept(f"{positives} and {negatives}", name, *classes)


READERS: dict[str, Callable[[Path], Concept]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
}


def _concept(origin: Path | str, *fields: Any) -> Concept:
    try:
        return Concept(*fields)
    except SelfcondError as error:
        raise SelfcondError(f"{origin}: {error}") from None


def _parse_json(text: str, path: Path, line: int | None = None) -> Any:
    """Parse a whole file, or the given line of one. Keys are normalised like headers."""
    where = f"{path}, line {line}" if line else str(path)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            cause = "more follows the JSON value; keep one value in the file, or one object a line"
        elif error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            cause = "the JSON is cut short; complete it or save the file again"
        else:
            cause = f"invalid JSON at column {error.colno} ({error.msg.removesuffix(' at')}); mend it there"
        raise SelfcondError(f"{path}, line {line or error.lineno}: {cause}") from error
    except SelfcondError as error:
        raise SelfcondError(f"{where}: {error}") from None
    except (RecursionError, ValueError) as error:
        raise SelfcondError(
            f"{where}: the JSON nests too deeply or holds too long a number; mend it"
        ) from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key would silently replace the sentences or label before it."""
    fields: dict[str, Any] = {}
    for written, value in pairs:
        key = written.strip().lower()
        if key in fields and key in (*COLUMNS, "sentences", "positive", "negative"):
            raise SelfcondError(f"the key {key!r} appears twice in one object; keep one")
        fields[key] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _records(path: Path, records: Iterable[tuple[int, Any]], unit: str) -> Iterator[tuple[int, Any, Any]]:
    for number, record in records:
        if not isinstance(record, dict) or "text" not in record or "label" not in record:
            raise SelfcondError(
                f'{path}, {unit} {number}: found {excerpt(record)}; give an object with "text" and "label"'
            )
        yield number, record["text"], record["label"]


def _parquet_column(path: Path, names: list[str], wanted: str) -> str:
    found = [name for name in names if normalise_header(name) == wanted]
    if len(found) != 1:
        raise SelfcondError(
            f"{path} has {'more than one' if found else 'no'} {wanted} column (found {excerpt(names)}); "
            "give it one named text and one named label"
        )
    return found[0]
