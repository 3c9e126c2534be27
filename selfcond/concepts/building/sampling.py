"""Sampling each concept's sentences from a corpus.

The seed puts the corpus in one order, and every concept takes the first sentences that suit it. So each gets
a random sample that does not depend on the other concepts, and yet they share sentences wherever they can,
which the model then runs only once.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import xxhash

from selfcond.concepts.checking import length_ranks, text_lengths
from selfcond.concepts.concept import MAX_SENTENCES, Concept, safe_name
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.reading import excerpt

MAX_CONCEPTS = 10_000
_BIN_RATIO = 1.15  # Each bin of lengths ends at this many times its start.
_TRIM_STEPS = 200  # A step of trimming drops one sentence in this many, so that large concepts stay quick.
LENGTH_TOLERANCE = 0.05  # how far from 0.5 the AUROC of length may be


@dataclass(frozen=True)
class Plan:
    """How many sentences and concepts to sample from a corpus.

    Args:
        positives, negatives: the most sentences of each class in a concept.
        min_sentences: a concept with fewer sentences in a class is left out.
        limit: the most concepts to build. The most frequent come first.
        seed: decides which sentences are sampled.
        match_length: choose negatives whose lengths match those of the positives.
        max_chars: longer sentences are left out.

    Example:
        >>> built = build_samples("reviews.csv", "small", plan=Plan(positives=100, negatives=250))
    """

    positives: int = 500
    negatives: int = 1000
    min_sentences: int = 1
    limit: int | None = None
    seed: int = 0
    match_length: bool = True
    max_chars: int = 1000

    def __post_init__(self) -> None:
        for name in ("positives", "negatives", "min_sentences", "max_chars"):
            check_whole(name, getattr(self, name), 1, MAX_SENTENCES)
        check_whole("seed", self.seed, 0, 2**64 - 1)
        if self.limit is not None:
            check_whole("limit", self.limit, 1, MAX_CONCEPTS)


PLANS = {  # the default for each kind of concept
    "sense": Plan(50, 500, 50),
    "homograph": Plan(500, 1000, 20),
    "keyword": Plan(),
    "abstract": Plan(),
    "about": Plan(110, 200, 20),
    "sample": Plan(100, 250),
}


@dataclass
class Built:
    """The concepts that were built, and what was left out."""

    concepts: list[Concept] = field(default_factory=list)
    too_small: list[str] = field(default_factory=list)  # the names of the concepts left out
    already_there: int = 0  # other concepts in the folder that these were written to
    # Sentences left out:
    repeated: int = 0
    too_long: int = 0
    in_both: int = 0  # sentences in both classes of some concept, which gets them in neither


class SentencePool:
    """A corpus's distinct sentences, numbered in the seed's order."""

    def __init__(self, texts: Collection[str], plan: Plan) -> None:
        distinct = set(texts)
        kept = (text for text in distinct if len(text) <= plan.max_chars)
        # Hashing the text makes the order of two sentences independent of the rest of the corpus.
        self.texts = sorted(kept, key=lambda text: xxhash.xxh3_128_digest(_encoded(text), seed=plan.seed))
        self.lengths = text_lengths(self.texts)
        self.repeated, self.too_long = len(texts) - len(distinct), len(distinct) - len(self.texts)
        self._numbers = {text: i for i, text in enumerate(self.texts)}

    def numbers(self, texts: Iterable[str]) -> set[int]:
        return {self._numbers[text] for text in texts if text in self._numbers}

    def mask(self, numbers: Collection[int]) -> np.ndarray:
        mask = np.zeros(len(self.texts), bool)
        mask[list(numbers)] = True
        return mask


Candidates = tuple[str, np.ndarray, np.ndarray]  # a name, and masks over the pool for each class


def sample_concepts(
    pool: SentencePool, candidates: Iterable[Candidates], plan: Plan, group: str, source: str
) -> Built:
    """Build a concept from each candidate that has enough sentences, until the plan's limit."""
    built = Built(repeated=pool.repeated, too_long=pool.too_long)
    in_both = pool.mask(())
    names: dict[str, str] = {}
    for name, positive, negative in candidates:
        positives, negatives = np.flatnonzero(positive & ~negative), np.flatnonzero(negative & ~positive)
        in_both |= positive & negative
        if min(len(positives), len(negatives)) < plan.min_sentences:
            built.too_small.append(name)
            continue
        if (other := names.setdefault(safe_name(name).casefold(), name)) != name:
            raise SelfcondError(f"{excerpt(other)} and {excerpt(name)} would share a file name; rename one")
        positives = positives[: plan.positives]
        if plan.match_length:
            negatives = negatives[match_lengths(pool.lengths[positives], pool.lengths[negatives], plan)]
        classes = (tuple(pool.texts[i] for i in part) for part in (positives, negatives[: plan.negatives]))
        built.concepts.append(Concept(safe_name(name), next(classes), next(classes), group, source))
        if len(built.concepts) == plan.limit:
            break
    built.in_both = int(in_both.sum())
    if not built.concepts:
        causes = [
            f"{n:,} of the sentences {why}"
            for n, why in [
                (built.too_long, "were longer than --max-chars"),
                (built.in_both, "were in both classes"),
            ]
            if n
        ]
        raise SelfcondError(
            f"no {f'{group} concept'.strip()} has {plan.min_sentences:,} or more sentences in each class"
            + (f" ({' and '.join(causes)})" if causes else "")
            + ("; lower --min-sentences, or give more text" if plan.min_sentences > 1 else "; give more text")
        )
    return built


def sample_concept(concept: Concept, plan: Plan) -> Built:
    """Sample a smaller concept from a concept's own sentences."""
    pool = SentencePool(concept.sentences, plan)
    on, off = (pool.mask(pool.numbers(part)) for part in (concept.positives, concept.negatives))
    return sample_concepts(pool, [(concept.name, on, off)], plan, concept.group, concept.source)


def check_concept_count(count: int, plan: Plan) -> None:
    if count > MAX_CONCEPTS and plan.limit is None:
        raise SelfcondError(
            f"that makes {count:,} concepts, past the limit of {MAX_CONCEPTS:,}; check the columns, or give "
            "--limit or --min-sentences"
        )


def match_lengths(positives: np.ndarray, offered: np.ndarray, plan: Plan) -> np.ndarray:
    """Return the indices of the offered sentences to take, so that length does not predict the label.

    Both arrays come from `text_lengths`, and earlier sentences are preferred. The AUROC of length, both in
    characters and in words, ends within LENGTH_TOLERANCE of 0.5. The exception is when that would leave fewer
    than a quarter of the negatives that are wanted, or fewer than `plan.min_sentences`.
    """
    wanted = min(plan.negatives, len(offered))
    own, bins = (np.floor(np.log(n[:, 0]) / np.log(_BIN_RATIO)).astype(int) for n in (positives, offered))
    names, counts = np.unique(own, return_counts=True)
    quotas = np.diff(counts.cumsum() * wanted // len(positives), prepend=0)
    taken = np.zeros(len(offered), bool)
    for name, quota in zip(names, quotas, strict=True):
        taken[np.flatnonzero(bins == name)[:quota]] = True

    # The AUROC of each length is 0.5 minus the mean of the offsets that are taken.
    offsets = length_ranks(positives, offered) - 0.5
    _fill(taken, offsets, wanted)  # Some bins may have run short.
    # Some corpora cannot be matched, so this many negatives are always kept.
    fewest = min(wanted, max(plan.min_sentences, -(-wanted // 4)))
    if (missing := fewest - taken.sum()) > 0:
        spare = np.flatnonzero(~taken)
        distance = np.abs(offered[spare, 0] - np.median(positives[:, 0]))
        taken[spare[np.argsort(distance, kind="stable")[:missing]]] = True
    if _excess(offsets[taken]).any():
        _trim(taken, offsets, fewest)
        if not _excess(offsets[taken]).any():
            _fill(taken, offsets, wanted)  # Better sentences take the place of those that were dropped.
    return np.flatnonzero(taken)


def _excess(offsets: np.ndarray) -> np.ndarray:
    """Return how far the mean of each column lies outside the tolerance, with its sign."""
    mean, limit = offsets.mean(0), LENGTH_TOLERANCE + 1e-12  # A mean exactly at the limit may round past it.
    return mean - mean.clip(-limit, limit)


def _fill(taken: np.ndarray, offsets: np.ndarray, wanted: int) -> None:
    """Take more sentences, up to `wanted`. Each must keep both means within tolerance, or improve them."""
    totals, count = offsets[taken].sum(0).tolist(), int(taken.sum())
    for i in np.flatnonzero(~taken):
        if count == wanted:
            break
        after = [total + offset for total, offset in zip(totals, offsets[i].tolist(), strict=True)]
        limit = LENGTH_TOLERANCE * (count + 1)
        if all(abs(new) <= max(abs(old), limit) for new, old in zip(after, totals, strict=True)):
            taken[i], totals, count = True, after, count + 1


def _trim(taken: np.ndarray, offsets: np.ndarray, fewest: int) -> None:
    """Drop the sentences with extreme offsets, until both means are within tolerance or `fewest` remain.

    A drop can move a mean past its other limit, so each step chooses its direction again.
    """
    kept = np.flatnonzero(taken)
    while len(kept) > fewest and (excess := _excess(offsets[kept])).any():
        count = min(len(kept) - fewest, -(-len(kept) // _TRIM_STEPS))
        # Among equal offsets, the later sentences are dropped first.
        worst = np.argsort((offsets[kept] * excess).sum(1), kind="stable")[-count:]
        taken[kept[worst]] = False
        kept = np.delete(kept, worst)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # `Concept` later reports a sentence that cannot be encoded.
