"""Checking a concept for confounds, such as length or case, that could decide its experts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from selfcond.concepts.concept import Concept
from selfcond.concepts.sources import SMALL_CLASS, ConceptSet, OnSkip
from selfcond.concepts.tables import DEFAULT_COLUMNS, Columns
from selfcond.concepts.words import LONG_TEXT, words
from selfcond.io.reading import PathLike

LENGTH_MARGIN = 0.1  # Length is a confound if its AUROC is further than this from 0.5.
CASE_MARGIN = 0.5  # Case is one if the classes' shares of sentences with a capital differ by more.
BALANCE = (1 / 21, 2 / 3)  # The share of positives should lie in this range.


@dataclass(frozen=True)
class Check:
    """A concept's sizes and possible confounds. Sentences are compared without case and punctuation."""

    positives: int
    negatives: int
    duplicates: int  # sentences that repeat another in their class
    overlap: int  # sentences that are in both classes
    length_auroc: float  # in characters or in words, whichever predicts the label better
    capitals: tuple[float, float]  # the share of positives, and of negatives, that hold a capital

    @property
    def is_small(self) -> bool:
        return min(self.positives, self.negatives) < SMALL_CLASS

    @property
    def length_is_confound(self) -> bool:
        return abs(self.length_auroc - 0.5) > LENGTH_MARGIN

    @property
    def case_is_confound(self) -> bool:
        return abs(self.capitals[0] - self.capitals[1]) > CASE_MARGIN

    def findings(self) -> list[str]:
        found = []
        share = self.positives / (self.positives + self.negatives)
        if self.duplicates:
            found.append(
                f"duplicates: {self.duplicates:,} repeat a sentence of their class, and so count twice"
            )
        if self.overlap:
            found.append(f"overlap: {self.overlap:,} in both classes, but for case, spacing or punctuation")
        if self.is_small:
            found.append(f"size: with under {SMALL_CLASS} sentences in a class, units rank high by chance")
        if not BALANCE[0] <= share <= BALANCE[1]:
            found.append(f"imbalance: {share:.0%} are positive, so an AP of {share:.2f} is chance")
        if self.length_is_confound:
            found.append(
                f"length: positives are {'longer' if self.length_auroc > 0.5 else 'shorter'} (AUROC "
                f"{self.length_auroc:.2f}), so units that count tokens will pass for experts"
            )
        if self.case_is_confound:
            found.append(
                f"case: {self.capitals[0]:.0%} of positives and {self.capitals[1]:.0%} of negatives hold a "
                "capital, so units that detect case will pass for experts"
            )
        return found


def check_concepts(
    given: PathLike | Iterable[PathLike], columns: Columns = DEFAULT_COLUMNS, on_error: OnSkip | None = None
) -> list[tuple[Concept, Check]]:
    """Return each concept in some files and folders with its check. The arguments are `ConceptSet`'s.

    Example:
        >>> [check.findings() for concept, check in check_concepts("football")]
        [[]]
    """
    return [(concept, check_concept(concept)) for concept in ConceptSet(given, columns, on_error).read()]


def check_concept(concept: Concept) -> Check:
    classes = concept.positives, concept.negatives
    positive, negative = (set(map(_normalised, part)) for part in classes)
    capitals = [
        sum(text[:LONG_TEXT] != text[:LONG_TEXT].lower() for text in part) / len(part) for part in classes
    ]
    by_characters = _auroc(*([len(text) for text in part] for part in classes))
    by_words = _auroc(*([len(text.split(maxsplit=LONG_TEXT)) for text in part] for part in classes))
    return Check(
        positives=len(concept.positives),
        negatives=len(concept.negatives),
        duplicates=len(concept.sentences) - len(positive) - len(negative),
        overlap=len(positive & negative),
        length_auroc=max(by_characters, by_words, key=lambda auroc: abs(auroc - 0.5)),
        capitals=(capitals[0], capitals[1]),
    )


def length_ranks(positives: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return, for each of the other lengths, the share of positives that are shorter. A tie counts half."""
    ordered = np.sort(positives)
    return (ordered.searchsorted(others, "left") + ordered.searchsorted(others, "right")) / (2 * len(ordered))


def _normalised(text: str) -> str:
    """Return the text without its case, spacing and punctuation."""
    return text if len(text) > LONG_TEXT else " ".join(words(text)) or text.strip()


def _auroc(positives: Sequence[int], negatives: Sequence[int]) -> float:
    return float(1 - length_ranks(np.array(positives), np.array(negatives)).mean())
