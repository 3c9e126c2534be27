"""Dropping drafts that missed their subject, as judged by the words of all the others."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from selfcond.concepts.words import WordMatcher, inflections, words

STEM = 5  # letters that stand for a word
RARE = 0.02  # added to the share of a class that holds a word, so that a word seen once counts for little
MARGIN = math.log(3)  # a positive's words must be thrice as likely among positives

Draft = tuple[str, str]  # subject, sentence


def sift(about: str, drafts: Iterable[Draft]) -> tuple[list[str], list[str]]:
    """(positives, negatives), each sentence once. Drafts whose subject is `about` are meant as positives.

    Naive Bayes weighs a positive without itself, and a negative without any of its subject, whose sentences
    would vouch for each other. A subject goes whole if half of it passes for positive.
    """
    by_subject: dict[str, list[str]] = defaultdict(list)
    distinct = {tuple(words(text)): (subject, text) for subject, text in drafts if text}
    for subject, text in distinct.values():
        by_subject[subject].append(text)
    meant = by_subject.pop(about, [])
    others = [text for texts in by_subject.values() for text in texts]
    on, off = _counts(meant), _counts(others)

    def odds(text: str, on: Counter[str], off: Counter[str]) -> float:
        return sum(
            math.log((on[stem] / len(meant) + RARE) / (off[stem] / len(others) + RARE))
            for stem in sorted(_stems(text))
        )

    if not (meant and others):
        return [], []
    names_it = WordMatcher(inflections(" ".join(words(about)))).holds
    negatives = []
    for texts in by_subject.values():
        rest = off - _counts(texts)
        kept = [text for text in texts if odds(text, on, rest) < MARGIN and not names_it(text)]
        negatives += kept if len(kept) > len(texts) / 2 else []
    return [text for text in meant if odds(text, on - _counts([text]), off) > MARGIN], negatives


def _stems(text: str) -> set[str]:
    return {word[:STEM] for word in words(text)}


def _counts(texts: Sequence[str]) -> Counter[str]:
    return Counter(stem for text in texts for stem in _stems(text))
