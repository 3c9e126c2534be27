"""Reading the prompts and replies of `steer --examples`. It needs no torch."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from selfcond.concepts.tables import read_records
from selfcond.errors import SelfcondError
from selfcond.io.delimited import MissingColumnError
from selfcond.io.reading import PathLike, as_list, excerpt, is_unicode, plain_newlines, plain_spelling

MIN_EXAMPLES = 8
ROLES = ("system", "user", "assistant")
# The first of these layouts that a file has is read. The later ones are those of common training sets.
LAYOUTS = (("prompt", "reply"), ("prompt", "completion"), ("prompt", "response"), ("messages",))


class Exchange(NamedTuple):
    """A chat, and the reply that the user wants to follow it."""

    messages: Sequence[Mapping[str, Any]]
    reply: str


# It is a file, or a list of (prompt, reply) pairs, of whole chats, or of dicts with the keys of a layout.
Examples = PathLike | Iterable[Sequence[Any] | Mapping[str, Any]]


def read_examples(given: Examples) -> list[Exchange]:
    """Read and check the examples. A whole chat must end with the assistant's reply."""
    if isinstance(given, str | os.PathLike):
        exchanges = _read_file(Path(given))
    else:
        exchanges = [_exchange(own, f"example {i}") for i, own in enumerate(as_list(given, "examples"), 1)]
    if len(exchanges) < MIN_EXAMPLES:
        raise SelfcondError(f"too few examples were given ({len(exchanges)}); give at least {MIN_EXAMPLES}")
    return exchanges


def _read_file(path: Path) -> list[Exchange]:
    errors: list[MissingColumnError] = []
    exchanges: list[Exchange] = []
    for columns in LAYOUTS:
        try:
            records = read_records(path, columns)
            for number, *cells in records.rows:
                row = dict(zip(columns, cells, strict=True))
                exchanges.append(_exchange(row, f"{path}, {records.unit} {number}"))
            return exchanges
        except MissingColumnError as error:
            if exchanges:  # The file has this layout, and a later row lacks one of its keys.
                raise
            errors.append(error)
    raise SelfcondError(f'{errors[0]}, or give whole chats under "messages" in JSON Lines')


def _exchange(given: Any, where: str) -> Exchange:
    """Check a (prompt, reply) pair, a list of messages, or a dict that holds either."""
    if isinstance(given, Exchange):
        return given
    if isinstance(given, Mapping) and (keys := next((k for k in LAYOUTS if given.keys() >= set(k)), None)):
        given = [given[key] for key in keys] if len(keys) == 2 else given[keys[0]]
    if hasattr(given, "tolist"):  # The rows of a table's values are NumPy arrays.
        given = given.tolist()
    match given:
        case [str() | int() | float() | None as prompt, str() | int() | float() | None as reply]:
            message = {"role": "user", "content": _text(prompt, "prompt", where)}
            return Exchange([message], _text(reply, "reply", where))
        case [*items] if all(isinstance(item, Mapping) for item in items):
            messages = [_message(item, where) for item in items]
            if [message["role"] for message in messages[-2:]] == ["user", "assistant"]:
                return Exchange(messages[:-1], messages[-1]["content"])
    raise SelfcondError(
        f"{where}: {excerpt(given)} is not an example; give a prompt and a reply as text, or a list of "
        "messages that ends with the user's and then the assistant's"
    )


def _message(given: Mapping[str, Any], where: str) -> dict[str, str]:
    if (role := str(given.get("role")).strip().lower()) not in ROLES:
        raise SelfcondError(f"{where}: a role is {excerpt(given.get('role'))}; use one of {', '.join(ROLES)}")
    return {"role": role, "content": _text(given.get("content"), f"{role}'s message", where)}


def _text(cell: object, what: str, where: str) -> str:
    if not isinstance(cell, str | int | float | None):
        raise SelfcondError(f"{where}: the {what} is {excerpt(cell)}; give it as plain text")
    is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
    if is_missing or not (text := plain_spelling(plain_newlines(str(cell))).strip()):
        raise SelfcondError(f"{where}: the {what} is blank; fill it in, or remove the example")
    if not is_unicode(text):
        raise SelfcondError(f"{where}: the {what} holds bytes that are not text; give it as valid Unicode")
    return text
