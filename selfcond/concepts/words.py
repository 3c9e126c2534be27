"""Finding words and phrases in texts, whole and whatever their case."""

import re
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from selfcond.errors import SelfcondError
from selfcond.io.reading import as_list, check_word

LONG_TEXT = 100_000  # characters. A longer text is not split at once: its words take 20 times its memory.
_LETTER = r"[^\W_]"  # or digit
_WORD = re.compile(f"{_LETTER}+")


def words(text: str) -> list[str]:
    return _WORD.findall(_fold(text).replace("n't", " n't"))


def plurals(word: str) -> set[str]:
    """Return the word and its plurals in -s and -men."""
    return {word, f"{word}s", re.sub("man$", "men", word)}


def inflections(word: str) -> set[str]:
    """Return the word with every regular English ending. Most results are not words, and match nothing."""
    stems = {word, word.removesuffix("e"), word + word[-1:], re.sub("y$", "i", word)}
    return {word, word + "s"} | {stem + end for stem in stems if len(stem) > 2 for end in ("es", "ed", "ing")}


class WordMatcher:
    """Finds any of some words or phrases. A * at either end of one is a wildcard."""

    def __init__(self, phrases: Iterable[str]) -> None:
        phrases = as_list(phrases, "words", ordered=False)
        if not phrases or not all(phrase.replace("*", "").strip() for phrase in phrases):
            raise SelfcondError("the word list is empty, or holds a blank word; give the concept's words")
        self._pattern = re.compile("|".join(map(_pattern, phrases)))

    def holds(self, text: str) -> bool:
        return bool(self._pattern.search(_fold(text)))

    def ends(self, text: str) -> list[int]:
        """Return the index in `text` just past each match. Casefolding may change a text's length."""
        cuts = range(len(text) + 1)
        return [
            bisect_right(cuts, found.end(), key=lambda cut: len(_fold(text[:cut]))) - 1
            for found in self._pattern.finditer(_fold(text))
        ]


class WordIndex:
    """An inverted index for many searches of the same texts. Punctuation counts as a space."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts
        self._holding: dict[str, list[int]] = defaultdict(list)
        for i, text in enumerate(texts):
            for word in set(words(text)):
                self._holding[word].append(i)

    def holding(self, phrases: Iterable[str]) -> set[int]:
        """Return the indices of the texts that contain any of `phrases`."""
        found: set[int] = set()
        for first, *rest in filter(None, map(words, phrases)):
            if not rest:
                found.update(self._holding.get(first, ()))
                continue
            possible = set.intersection(*(set(self._holding.get(word, ())) for word in (first, *rest)))
            if possible:
                matcher = WordMatcher(" ".join([first, *rest]))
                found.update(i for i in possible if matcher.holds(" ".join(words(self._texts[i]))))
        return found


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")


def _pattern(phrase: str) -> str:
    check_word(phrase)
    phrase = _fold(phrase).strip()
    start = "" if phrase.startswith("*") else f"(?<!{_LETTER})"
    end = "" if phrase.endswith("*") else f"(?!{_LETTER})"
    return start + r"\s+".join(map(re.escape, phrase.strip("*").split())) + end
