"""From rows of text and label to the two classes."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from selfcond.errors import SelfcondError
from selfcond.io.reading import PathLike, excerpt

# Spreadsheets write TRUE and FALSE in the user's language.
_TRUE = "true t yes y positive pos + wahr vrai verdadero vero verdadeiro waar"
_FALSE = "false f no n negative neg - falsch faux falso onwaar"
_WORDS = dict.fromkeys(_TRUE.split(), 1) | dict.fromkeys(_FALSE.split(), 0)
_NUMBER = re.compile(r"([+-]?[01])(?:[.,]0+)?(?:e[+-]?0+)?")


def split_classes(
    path: PathLike, rows: Iterable[tuple[int, object, object]], unit: str = "line", positive: object = None
) -> tuple[list[str], list[str]]:
    """The positives and negatives of rows `(number, text, label)`; `unit` is what the numbers count."""
    positives: list[str] = []
    negatives: list[str] = []
    first: dict[int, int] = {}  # where each of 1, 0 and -1 is first seen
    signs: dict[int, int] = {}  # and each of + and -
    for number, text, label in rows:
        if _is_blank(text) and _is_blank(label):
            continue
        if _is_blank(text):
            raise SelfcondError(f"{path}, {unit} {number}: the text is blank; fill it in or remove the row")
        if not isinstance(text, str):
            raise SelfcondError(f"{path}, {unit} {number}: the text is {excerpt(text)}; give it as a string")
        value = _label_value(str(label)) if isinstance(label, str | int | float | Decimal) else None
        if positive is not None and not _is_blank(label):
            value = int(str(label).strip().casefold() == str(positive).strip().casefold())
        if value is None:
            cause = "the label is missing" if _is_blank(label) else f"unknown label {excerpt(label)}"
            raise SelfcondError(
                f"{path}, {unit} {number}: {cause}; use 1 and 0, true and false, yes and no, "
                "or positive and negative"
            )
        first.setdefault(value, number)
        if str(label).strip() in ("+", "-"):
            signs.setdefault(value, number)
        (positives if value == 1 else negatives).append(text)
    if signs.keys() == {0} and positives:  # with no +, a dash stands for a blank
        raise SelfcondError(
            f"{path}, {unit} {signs[0]}: the label is missing ('-'); fill it in or remove the row"
        )
    if 0 in first and -1 in first:
        # Beside -1, a 0 may be neutral; beside 0, a -1 may be unlabelled.
        raise SelfcondError(
            f"{path} has both the label 0 ({unit} {first[0]}) and the label -1 ({unit} {first[-1]}); "
            "a concept has two classes, so label the negatives one way and remove the other rows"
        )
    return positives, negatives


@lru_cache(maxsize=64)
def _label_value(label: str) -> int | None:
    word = unicodedata.normalize("NFKC", label).strip().lower().replace("\N{MINUS SIGN}", "-")
    number = _NUMBER.fullmatch(word)
    return int(number.group(1)) if number else _WORDS.get(word)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
