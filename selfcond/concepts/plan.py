"""How many sentences and concepts a builder draws, and which."""

from dataclasses import dataclass

from selfcond.concepts.concept import MAX_SENTENCES
from selfcond.errors import check_whole

MAX_CONCEPTS = 10_000


@dataclass(frozen=True)
class Plan:
    positives: int = 500  # at most
    negatives: int = 1000
    min_sentences: int = 1  # in each class, or the concept is left out
    limit: int | None = None  # of concepts, the most frequent first
    seed: int = 0
    match_length: bool = True
    max_chars: int = 1000

    def __post_init__(self) -> None:
        for name in ("positives", "negatives", "min_sentences", "max_chars"):
            check_whole(name, getattr(self, name), 1, MAX_SENTENCES)
        check_whole("seed", self.seed, 0, 2**64 - 1)
        if self.limit is not None:
            check_whole("limit", self.limit, 1, MAX_CONCEPTS)


PLANS = {  # the default of each kind of concept
    "sense": Plan(50, 500, 50),
    "homograph": Plan(500, 1000, 20),
    "keyword": Plan(),
    "abstract": Plan(),
    "about": Plan(110, 200, 20),
    "sample": Plan(100, 250),
}
