"""One reader for each kind of concept file."""

import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from selfcond.concepts.columns import Columns
from selfcond.concepts.concept import MAX_SENTENCES, Concept, safe_name
from selfcond.concepts.labels import pick_class, plain_label, split_classes
from selfcond.concepts.tables import MAX_FILE_BYTES, Records, load_json, read_records
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.delimited import MissingColumnError, normalise_header
from selfcond.io.reading import excerpt, read_lines, suffix_of, unpacked_name

VERSION_KEY, VERSION = "selfcond_format", 1

_CLASS_SUFFIX = re.compile(r"(?i)(?:^|[ ._-])pos(?:itives?)?$")


def read_json(path: Path, columns: Columns) -> Concept:
    """ml-selfcond's object, or a table of objects with `text` and `label`."""
    data = load_json(path, [columns.text, columns.label])
    if isinstance(data, Records):
        return _from_records(path, data, columns)
    sentences = data.get("sentences") if isinstance(data, dict) else None
    if not isinstance(sentences, dict):
        raise MissingColumnError(
            f'{path} is not a concept: it needs {{"sentences": {{"positive": [...], "negative": [...]}}}}, '
            'or a list of {"text": ..., "label": ...}'
        )
    warn_if_label_unused(path, columns)
    if data.get(VERSION_KEY, VERSION) != VERSION:
        raise SelfcondError(f"{path} is in a newer format, {excerpt(data[VERSION_KEY])}; upgrade selfcond")
    if unknown := sorted(sentences.keys() - {"positive", "negative"}):
        raise SelfcondError(f'{path}: unknown label {excerpt(unknown[0])}; use "positive" and "negative"')
    return _concept(
        path,
        data.get("concept") or unpacked_name(path).stem,
        sentences.get("positive", []),
        sentences.get("negative", []),
        data.get("group") or "",
        data.get("source") or "",
    )


def warn_if_label_unused(source: object, columns: Columns) -> None:
    """A concept that is no table has its classes already. No error: the label may suit other sources."""
    if columns.positive is not None:
        message = f"{source} is not a table, so it keeps its own positives whatever --positive-label says"
        warnings.warn(message, SelfcondWarning, stacklevel=1)


def to_json(concept: Concept) -> str:
    """ml-selfcond's object, in ASCII so that no reader has to guess its encoding."""
    about = {VERSION_KEY: VERSION, "concept": concept.name, "group": concept.group, "source": concept.source}
    sentences = {"positive": concept.positives, "negative": concept.negatives}
    return json.dumps(about | {"sentences": sentences}, indent=1) + "\n"


def read_table(path: Path, columns: Columns) -> Concept:
    return _from_records(path, read_records(path, [columns.text, columns.label]), columns)


def read_pair(positives: Path, negatives: Path) -> Concept:
    """Two text files, named after the first less any "positive", or else after its folder."""
    for path in (positives, negatives):
        if suffix_of(path) in READERS:
            raise SelfcondError(
                f"{path} is not plain text: a pair of files holds a sentence a line, so save it as .txt, "
                "or give it alone if it is a whole concept"
            )
    classes = [
        read_lines(p, max_bytes=MAX_FILE_BYTES, max_rows=MAX_SENTENCES) for p in (positives, negatives)
    ]
    name = _CLASS_SUFFIX.sub("", unpacked_name(positives).stem)
    name = name or positives.parent.resolve().name.lstrip(".") or "concept"
    return _concept(f"{positives} and {negatives}", name, *classes)


READERS: dict[str, Callable[[Path, Columns], Concept]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".xlsx": read_table,
    ".parquet": read_table,
}


def _concept(origin: Path | str, *fields: Any) -> Concept:
    try:
        return Concept(*fields)
    except SelfcondError as error:
        raise SelfcondError(f"{origin}: {error}") from None


def _from_records(path: Path, records: Records, columns: Columns) -> Concept:
    name = unpacked_name(path).stem
    if columns.positive is None:
        return _concept(path, name, *split_classes(path, records.rows, records.unit))
    # Where the file names its classes, a class may be given by its name or by its number.
    names, positive = records.class_names.get(normalise_header(columns.label), []), columns.positive
    if (wanted := plain_label(str(positive))) not in map(plain_label, names):
        positive = {str(number): own for number, own in enumerate(names)}.get(wanted, positive)
    positives, negatives, classes = pick_class(path, records.rows, records.unit, positive)
    if classes > 2:  # the file holds a concept for each, and their tables should not share a name
        name = safe_name(f"{name}-{plain_label(str(columns.positive))}")
    return _concept(path, name, positives, negatives)
