"""What `steer` can be asked for. It needs no torch, so a mistake is refused at once."""

from collections.abc import Collection
from dataclasses import replace
from random import Random

from selfcond.concepts import Concept
from selfcond.errors import SelfcondError, check_choice

WAYS = ("overwrite", "shift", "transport", "sum")
SUPPRESSING_WAYS = ("det0", "aura", "shift", "transport")
SEARCH_TOKENS = 32  # in each text that compares candidates
# In each text that confirms or evaluates a condition, by `chat`. `generate` writes 20 tokens by default and
# the servers complete a text with 16, but they let a chat reply run to its end.
FULL_TOKENS = {False: 64, True: 256}
ENOUGH = 400  # sentences of each class


def chosen_ways(ways: str | Collection[str] | None, suppress: bool) -> Collection[str]:
    known = SUPPRESSING_WAYS if suppress else WAYS
    chosen = known if ways is None else [ways] if isinstance(ways, str) else ways
    if not chosen:
        raise SelfcondError("the list of ways is empty; name some, or leave it out for all")
    for way in chosen:
        check_choice("way to suppress" if suppress else "way", way, known)
    return chosen


def at_most_enough(concept: Concept) -> Concept:
    """A sample of a large concept: more sentences would take longer than the search, and change little."""
    random = Random(0)
    positives, negatives = (
        tuple(random.sample(own, ENOUGH)) if len(own) > ENOUGH else own
        for own in (concept.positives, concept.negatives)
    )
    return replace(concept, positives=positives, negatives=negatives)
