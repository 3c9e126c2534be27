"""Sentences kept out of a ranking, and what chance would score on them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import xxhash

from selfcond.experts.ranking import Labelled
from selfcond.responses.sentences import Sentence

CHANCE_QUANTILE = 0.95


def seeded_order(sentences: Sequence[Sentence], seed: int) -> np.ndarray:
    """A sort key for each sentence that does not depend on the others."""
    return np.array([xxhash.xxh3_64_intdigest(s.digest, seed=seed) for s in sentences], np.uint64)


def hold_out(concept: Labelled, order: np.ndarray, share: float) -> np.ndarray | None:
    """Which of the concept's sentences are held out: `share` of each class, a sentence with all its repeats.

    None if a class has too few sentences to be on both sides.
    """
    held = np.zeros(len(concept.labels), bool)
    for members in (concept.labels, ~concept.labels):
        distinct = np.unique(concept.sentences[members])
        count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
        held |= np.isin(concept.sentences, distinct[np.argsort(order[distinct], kind="stable")[:count]])
    both = all(len(np.unique(concept.labels[side])) == 2 for side in (held, ~held))
    return held if both else None


@lru_cache(maxsize=4096)
def chance(positives: int, total: int) -> tuple[float, float]:
    """The mean AP of a random order, which is above the share of positives, and its CHANCE_QUANTILE."""
    harmonic = (1 / np.arange(1, total + 1)).sum()
    mean = (positives - 1 + harmonic * (total - positives) / total) / (total - 1)
    # In a random order, the negatives fall into the gaps between positives as a Dirichlet-multinomial.
    random = np.random.default_rng(0)
    draws = max(40, min(4000, 1_000_000 // positives))
    gaps = random.multinomial(total - positives, random.dirichlet(np.ones(positives + 1), draws))
    hits = np.arange(1, positives + 1)
    ap = (hits / (hits + gaps[:, :-1].cumsum(1))).mean(1)
    return float(mean), float(np.quantile(ap, CHANCE_QUANTILE, method="higher"))
