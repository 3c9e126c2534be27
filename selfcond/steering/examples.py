"""Reading the prompts and replies of `steer --examples`. It needs no torch."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from selfcond.concepts.tables import read_records
from selfcond.errors import SelfcondError
from selfcond.io.delimited import MissingColumnError
from selfcond.io.reading import PathLike, as_list, excerpt, plain_newlines, plain_spelling

MIN_EXAMPLES = 8
# The first of these layouts that a file has is read. The later ones are those of common training sets.
LAYOUTS = (("prompt", "reply"), ("prompt", "completion"), ("prompt", "response"), ("messages",))


class Exchange(NamedTuple):
    """A chat, and the reply that the user wants to follow it."""

    messages: Sequence[Mapping[str, Any]]
    reply: str


# It is a file, or a list of (prompt, reply) pairs or of whole chats.
Examples = PathLike | Iterable[Sequence[Any]]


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
    errors = []
    for columns in LAYOUTS:
        try:
            records = read_records(path, columns)
            return [
                _exchange(cells if len(cells) == 2 else cells[0], f"{path}, {records.unit} {number}")
                for number, *cells in records.rows
            ]
        except MissingColumnError as error:
            errors.append(error)
    raise SelfcondError(f'{errors[0]}, or give whole chats under "messages" in JSON Lines')


def _exchange(given: Any, where: str) -> Exchange:
    """Check a (prompt, reply) pair, or a list of messages."""
    if isinstance(given, Exchange):
        return given
    match given:
        case [str() | int() | float() as prompt, str() | int() | float() as reply]:
            messages = [{"role": "user", "content": _text(prompt, "prompt", where)}]
        case [*messages, {"role": "assistant", "content": str() as reply}] if messages and all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            pass
        case _:
            raise SelfcondError(
                f"{where}: {excerpt(given)} is not an example; give a prompt and a reply as text, or a list "
                "of messages that ends with the assistant's"
            )
    return Exchange(messages, _text(reply, "reply", where))


def _text(cell: object, what: str, where: str) -> str:
    if not (text := plain_spelling(plain_newlines(str(cell))).strip()):
        raise SelfcondError(f"{where}: the {what} is blank; fill it in, or remove the example")
    return text
