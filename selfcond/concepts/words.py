"""Finding the sentences that hold a word or phrase, whatever its case."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

_WORD = re.compile(r"[^\W_]+")


def words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return _WORD.findall(folded.replace("n't", " n't"))


def inflections(word: str) -> set[str]:
    """The word with every regular English ending. Most are no words, and so match nothing."""
    stems = {word, word.removesuffix("e"), word + word[-1:], re.sub("y$", "i", word)}
    return {word, word + "s"} | {stem + end for stem in stems if len(stem) > 2 for end in ("es", "ed", "ing")}


class WordIndex:
    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts
        self._holding: dict[str, list[int]] = defaultdict(list)
        for i, text in enumerate(texts):
            for word in set(words(text)):
                self._holding[word].append(i)

    def holding(self, phrases: Iterable[str]) -> set[int]:
        """The indices of the texts that hold any of `phrases`."""
        found: set[int] = set()
        for first, *rest in filter(None, map(words, phrases)):
            if not rest:
                found.update(self._holding.get(first, ()))
                continue
            possible = set.intersection(*(set(self._holding.get(word, ())) for word in (first, *rest)))
            phrase = _spaced([first, *rest])
            found.update(i for i in possible if phrase in _spaced(words(self._texts[i])))
        return found


def _spaced(parts: list[str]) -> str:
    return f" {' '.join(parts)} "
