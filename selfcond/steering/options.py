"""What a search can be asked for, and the limits on what a condition may cost. It needs no torch."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from random import Random

from selfcond.concepts import Concept
from selfcond.errors import SelfcondError, check_choice, check_number


@dataclass(frozen=True)
class Limits:
    """Budgets, each against the plain model on the same prompts.

    Args:
        perplexity: of the generated texts, as a multiple.
        repetition: how much higher it may be.
        empty: likewise, for the share of blank texts.
        fluent_below: a perplexity that passes whatever the plain model's is; by default none.
        answers: the share of its right answers that has to remain.
        ordinary: the perplexity of ordinary text under a condition that suppresses, as a multiple.

    Example:
        selfcond.steer(model, tokenizer, concept, chat=True, limits=Limits(answers=1.0))
    """

    perplexity: float = 2.0
    repetition: float = 0.1
    empty: float = 0.1
    fluent_below: float = 0.0
    answers: float = 0.85
    ordinary: float = 1.05  # on prose unlike ours, the cost may be two or three times as high

    def __post_init__(self) -> None:
        check_number("the limit on perplexity", self.perplexity, 1)
        check_number("the limit on repetition", self.repetition, 0, 1)
        check_number("the limit on empty texts", self.empty, 0, 1)
        check_number("the perplexity that is always fluent", self.fluent_below, 0)
        check_number("the share of answers to keep", self.answers, 0, 1)
        check_number("the limit on ordinary text's perplexity", self.ordinary, 1)


METHODS = ("overwrite", "shift", "transport", "sum")
SUPPRESSING_METHODS = ("det0", "aura", "shift", "transport")
SEARCH_TOKENS = 32  # in each text that compares candidates
# In each text that confirms or evaluates a condition, by `chat`. `generate` writes 20 tokens by default and
# the servers complete a text with 16, but they let a chat reply run to its end.
FULL_TOKENS = {False: 64, True: 256}
MAX_SENTENCES = 400  # sentences of each class


def chosen_methods(ways: str | Collection[str] | None, suppress: bool) -> Collection[str]:
    known = SUPPRESSING_METHODS if suppress else METHODS
    chosen = known if ways is None else [ways] if isinstance(ways, str) else ways
    if not chosen:
        raise SelfcondError("the list of ways is empty; name some, or leave it out for all")
    for way in chosen:
        check_choice("way to suppress" if suppress else "way", way, known)
    return chosen


def subsampled(concept: Concept) -> Concept:
    """A sample of a large concept: more sentences would take longer than the search, and change little."""
    random = Random(0)
    positives, negatives = (
        tuple(random.sample(own, MAX_SENTENCES)) if len(own) > MAX_SENTENCES else own
        for own in (concept.positives, concept.negatives)
    )
    return replace(concept, positives=positives, negatives=negatives)
