"""Lists as users give them: Python objects, items with commas between them, or a file's lines."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from selfcond.errors import SelfcondError
from selfcond.io.reading import TABLE_SUFFIXES, PathLike, excerpt, plain_spelling, read_lines, suffix_of

MAX_WORD = 1000  # characters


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
    """An item on each line, less spaces at its end: nobody sees them, and after one a model expects no word.

    A table is refused, since its header, quotes and other columns would pass for part of the items.
    """
    if suffix_of(path) in TABLE_SUFFIXES:
        raise SelfcondError(f"{path} is a table; give a text file with an item on each line and no header")
    return [line.rstrip() for line in read_lines(path)]


def word_list(given: PathLike | Iterable[PathLike]) -> list[str]:
    """The distinct words, in order, of one or several strings of words with commas, or files of such lines.

    A `Path` is always a file. So is a string with the suffix of a text file or table, or one that names a
    file and is no bare word.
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
