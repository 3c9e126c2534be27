"""Lists as users give them: items with commas between them, or a file with an item on each line."""

import os
from collections.abc import Iterable

from selfcond.errors import SelfcondError
from selfcond.io.reading import TABLE_SUFFIXES, PathLike, excerpt, plain_spelling, read_lines, suffix_of

MAX_WORD = 1000  # characters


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
    parts = [given] if isinstance(given, str | os.PathLike) else given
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
    return not given.isalnum() and os.path.exists(given)
