"""One reader for each kind of concept file, and the split of labelled rows into two classes."""

import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from selfcond.concepts.concept import MAX_SENTENCES, Concept, safe_name
from selfcond.concepts.tables import MAX_FILE_BYTES, Columns, Records, load_json, read_records
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.delimited import MissingColumnError, normalise_header
from selfcond.io.reading import PathLike, excerpt, read_lines, some, suffix_of, unpacked_name

# Spreadsheets write TRUE and FALSE in the user's language.
_TRUE = "true t yes y positive pos + wahr vrai verdadero vero verdadeiro waar"
_FALSE = "false f no n negative neg - falsch faux falso onwaar"
_WORDS = dict.fromkeys(_TRUE.split(), 1) | dict.fromkeys(_FALSE.split(), 0)
_NUMBER = re.compile(r"([+-]?[01])(?:[.,]0+)?(?:e[+-]?0+)?")
_NUMERIC = re.compile(r"[+-]?[\d.,]+")
_MISSING = re.compile(r"n/?a|nan|null|none|[-?]")  # Other programs write a missing value like this.
_SPREADSHEET_ERROR = re.compile(r"#(n/a|[a-z/0]+[!?])")
MAX_LABEL = 1000  # characters
_POSITIVE_LABEL_HINT = "name the positives' label with --positive-label (in Python, positive_label)"

_LabelledRows = Iterable[tuple[int, object, object]]  # number, text, label
VERSION_KEY, VERSION = "selfcond_format", 1
_CLASS_SUFFIX = re.compile(r"(?i)(?:^|[ ._-])pos(?:itives?)?$")


def read_json(path: Path, columns: Columns) -> Concept:
    """Read a concept in ml-selfcond's format, or a table of objects with `text` and `label`."""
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
    """Warn that a source that is not a table ignores the positive label, which may be meant for others."""
    if columns.positive is not None:
        message = f"{source} is not a table, so it keeps its own positives whatever --positive-label says"
        warnings.warn(message, SelfcondWarning, stacklevel=1)


def to_json(concept: Concept) -> str:
    """Return the concept in ml-selfcond's format, in ASCII so that no reader has to guess its encoding."""
    about = {VERSION_KEY: VERSION, "concept": concept.name, "group": concept.group, "source": concept.source}
    sentences = {"positive": concept.positives, "negative": concept.negatives}
    return json.dumps(about | {"sentences": sentences}, indent=1) + "\n"


def read_table(path: Path, columns: Columns) -> Concept:
    return _from_records(path, read_records(path, [columns.text, columns.label]), columns)


def read_pair(positives: Path, negatives: Path) -> Concept:
    """Read two text files. The concept is named after the first without "positive", or after its folder."""
    for path in (positives, negatives):
        if suffix_of(path) in READERS:
            raise SelfcondError(
                f"{path} is not plain text: each file of a pair must hold one sentence on each line, so "
                "save it as .txt, or give it alone if it is a whole concept"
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
        return _concept(path, name, *_split_classes(path, records.rows, records.unit))
    # Where the file names its classes, a class may be given by its name or by its number.
    names, positive = records.class_names.get(normalise_header(columns.label), []), columns.positive
    if (wanted := plain_label(str(positive))) not in map(plain_label, names):
        positive = {str(number): own for number, own in enumerate(names)}.get(wanted, positive)
    positives, negatives, classes = _pick_class(path, records.rows, records.unit, positive)
    if classes > 2:  # Each class is a concept, and their tables need different names.
        name = safe_name(f"{name}-{plain_label(str(columns.positive))}")
    return _concept(path, name, positives, negatives)


def _split_classes(path: PathLike, rows: _LabelledRows, unit: str = "line") -> tuple[list[str], list[str]]:
    """Split rows into positives and negatives by labels such as 1 and 0. `unit` is "line" or the like."""
    positives: list[str] = []
    negatives: list[str] = []
    first: dict[int, int] = {}  # where each of 1, 0 and -1 is first seen
    signs: dict[int, int] = {}  # where each of + and - is first seen
    for number, text, label in _labelled(path, rows, unit):
        if (value := _label_value(label)) is None:
            raise SelfcondError(
                f"{path}, {unit} {number}: unknown label {excerpt(label)}; use 1 and 0, true and false, yes "
                f"and no, or positive and negative, or {_POSITIVE_LABEL_HINT}"
            )
        first.setdefault(value, number)
        if label.strip() in ("+", "-"):
            signs.setdefault(value, number)
        (positives if value == 1 else negatives).append(text)
    if signs.keys() == {0} and positives:  # Without any +, a dash means a missing label.
        raise SelfcondError(
            f"{path}, {unit} {signs[0]}: the label is missing ('-'); fill it in or remove the row"
        )
    if 0 in first and -1 in first:
        # Beside -1, a 0 may be neutral; beside 0, a -1 may be unlabelled.
        raise SelfcondError(
            f"{path} has both the label 0 ({unit} {first[0]}) and the label -1 ({unit} {first[-1]}); "
            "a concept has two classes, so label the negatives one way and remove the other rows, "
            f"or {_POSITIVE_LABEL_HINT}"
        )
    return positives, negatives


def _pick_class(
    path: PathLike, rows: _LabelledRows, unit: str, positive: object
) -> tuple[list[str], list[str], int]:
    """Return the texts with the label `positive`, the other texts, and the number of classes."""
    labelled = [(text, plain_label(label)) for _, text, label in _labelled(path, rows, unit)]
    labels, wanted = {label for _, label in labelled}, plain_label(str(positive))
    try:
        check_not_missing(labels)
    except SelfcondError as error:
        raise SelfcondError(f"{path}: {error}") from None
    chosen = labels & {wanted}
    if (value := _label_value(wanted)) is not None and all(_label_value(x) is not None for x in labels):
        chosen = {label for label in labels if _label_value(label) == value}  # 1 is also TRUE and yes
    if not chosen:
        raise SelfcondError(
            f"{path} has no label {excerpt(positive)} (found {some(sorted(labels), 20)}); give one of those "
            "as --positive-label, or another --label-column (in Python, positive_label and label_column)"
        )
    positives = [text for text, label in labelled if label in chosen]
    return positives, [text for text, label in labelled if label not in chosen], len(labels)


@lru_cache(maxsize=1024)
def plain_label(written: str) -> str:
    """Normalise a class, lemma or sense, so that case, spacing, a full stop and 1.0 for 1 do not matter."""
    label = "_".join(unicodedata.normalize("NFKC", written).lower().split())
    return re.sub(r"^(-?\d+)(?:[.,]0{1,2}|\.0+)$|(?<=\w)\.$", r"\1", label)


def check_not_missing(labels: Collection[str]) -> None:
    """Refuse labels that mark missing values, since those rows would become every class's negatives.

    Among labels that are words, "NA" or "none" may be a real class.
    """
    blanks = {label for label in labels if _MISSING.fullmatch(label)}
    numbered = all(
        label in blanks or label in ("true", "false") or _NUMERIC.fullmatch(label) for label in labels
    )
    for label in labels:
        if _SPREADSHEET_ERROR.fullmatch(label) or (numbered and label in blanks):
            raise SelfcondError(
                f"the label {excerpt(label.upper())} marks a missing value; label those rows or remove them"
            )


def _labelled(path: PathLike, rows: _LabelledRows, unit: str) -> Iterator[tuple[int, str, str]]:
    """Yield the rows that are not blank. Each must have a text and a label."""
    for number, text, label in rows:
        if _is_blank(text) and _is_blank(label):
            continue
        if _is_blank(text):
            problem = "the text is blank; fill it in or remove the row"
        elif not isinstance(text, str):
            problem = f"the text is {excerpt(text)}; give it as a string"
        elif _is_blank(label):
            problem = "the label is missing; fill it in or remove the row"
        elif not isinstance(label, str | int | float | Decimal) or len(str(label)) > MAX_LABEL:
            problem = f"unknown label {excerpt(label)}; give one word or number, or another --label-column"
        else:
            yield number, text, str(label)
            continue
        raise SelfcondError(f"{path}, {unit} {number}: {problem}")


@lru_cache(maxsize=64)
def _label_value(label: str) -> int | None:
    word = unicodedata.normalize("NFKC", label).strip().lower().replace("\N{MINUS SIGN}", "-")
    number = _NUMBER.fullmatch(word)
    return int(number.group(1)) if number else _WORDS.get(word)


def _is_blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())  # NaN too
