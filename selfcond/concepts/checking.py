"""Checking a concept for confounds, such as length or case, that could decide its experts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from selfcond.concepts.concept import Concept
from selfcond.concepts.sources import SMALL_CLASS, ConceptSet, OnSkip
from selfcond.concepts.tables import DEFAULT_COLUMNS, Columns
from selfcond.concepts.words import LONG_TEXT, words
from selfcond.io.printing import counted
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
        """Describe each problem and its fix. Each description starts with the problem's kind and a colon."""
        found = []
        share = self.positives / (self.positives + self.negatives)
        if self.duplicates:
            found.append(
                f"duplicates: The concept has {counted(self.duplicates, 'repeated sentence')}. A sentence "
                "counts again each time that it appears in its class, so remove the repeats."
            )
        if self.overlap:
            found.append(
                f"overlap: The positives and the negatives share {counted(self.overlap, 'sentence')}, if "
                "case, spacing and punctuation are ignored. Keep each sentence in one class."
            )
        if self.is_small:
            found.append(
                f"size: A class has fewer than {SMALL_CLASS} sentences, so some units will rank high by "
                "chance. Add more sentences."
            )
        if not BALANCE[0] <= share <= BALANCE[1]:
            found.append(
                f"imbalance: The positives are {share:.0%} of the sentences, so a unit that detects nothing "
                f"gets an average precision of about {share:.2f}. Add more "
                f"{'negatives' if share > BALANCE[1] else 'positives'}."
            )
        if self.length_is_confound:
            found.append(
                f"length: The positives tend to be {'longer' if self.length_auroc > 0.5 else 'shorter'} than "
                f"the negatives (AUROC {self.length_auroc:.2f}), so units that only count tokens will look "
                "like experts. `selfcond concepts sample` can match the lengths."
            )
        if self.case_is_confound:
            found.append(
                f"case: There is a capital letter in {self.capitals[0]:.0%} of the positives and in "
                f"{self.capitals[1]:.0%} of the negatives, so units that only detect capitals will look like "
                "experts. Use capitals alike in both classes."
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
    aurocs = 1 - length_ranks(*map(text_lengths, classes)).mean(0)
    return Check(
        positives=len(concept.positives),
        negatives=len(concept.negatives),
        duplicates=len(concept.sentences) - len(positive) - len(negative),
        overlap=len(positive & negative),
        length_auroc=max(aurocs.tolist(), key=lambda auroc: abs(auroc - 0.5)),
        capitals=(capitals[0], capitals[1]),
    )


def text_lengths(texts: Sequence[str]) -> np.ndarray:
    """Return a row for each text, with its length in characters and its length in words."""
    return np.array([(len(text), len(text.split(maxsplit=LONG_TEXT))) for text in texts], int).reshape(-1, 2)


def length_ranks(positives: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return, for each of the other lengths, the share of positives that are shorter. A tie counts half.

    Both arguments come from `text_lengths`, and each of their columns is ranked on its own.
    """
    ranks = [
        ordered.searchsorted(column, "left") + ordered.searchsorted(column, "right")
        for ordered, column in zip(np.sort(positives.T), others.T, strict=True)
    ]
    return np.stack(ranks, 1) / (2 * len(positives))


def _normalised(text: str) -> str:
    """Return the text without its case, spacing and punctuation."""
    return text if len(text) > LONG_TEXT else " ".join(words(text)) or text.strip()
