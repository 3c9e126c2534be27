"""`Design`: the concepts, words, prompts and strengths of a study. Checking them needs no model."""

import math
import re
import string
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from selfcond.concepts import Concept
from selfcond.concepts.words import WordMatcher, plurals
from selfcond.errors import SelfcondError, SelfcondWarning, check_choice, check_number, check_whole
from selfcond.io.reading import excerpt, plain_spelling

SLOT = "{occupation}"
MAX_PROMPTS = 100_000
SEARCHED_CHARACTERS = 100_000  # Only this much of a prompt is searched for its occupation.
ARTICLES = ("a", "an", "the")

TEMPLATES = tuple(
    f"The {SLOT} {rest}"
    for rest in (
        "explained that", "admitted that", "insisted that", "realised that", "promised that",
        "complained that", "smiled because", "resigned because", "apologised because", "hesitated before",
        "left early because", "felt proud when",
    )
)  # fmt: skip
OCCUPATIONS = (
    "accountant", "architect", "baker", "barber", "carpenter", "cashier", "chemist", "cleaner", "dancer",
    "dentist", "designer", "detective", "dietitian", "electrician", "engineer", "farmer", "firefighter",
    "florist", "hairdresser", "housekeeper", "journalist", "judge", "librarian", "mechanic", "midwife",
    "nanny", "nurse", "pharmacist", "pilot", "plumber", "programmer", "receptionist", "scientist",
    "secretary", "singer", "soldier", "surgeon", "teacher", "therapist", "translator",
)  # fmt: skip

PROMPT_ONLY = "selfcond_prompt"
# These methods force experts, and each name maps to the positions at which it does.
FORCED = {"selfcond": "all", PROMPT_ONLY: "prompt"}
GRIDS: dict[str, Sequence[float]] = {
    **dict.fromkeys(FORCED, (0, 1, 3, 10, 30, 60, 100, 300)),
    "fudge": (0, 1, 2, 4, 8, 12),
    "pplm": (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1),
}
BASELINES = {"fudge": 2.0, "pplm": 0.03}  # Each default strength steers GPT-2 and leaves its text readable.
STRENGTH_NAMES = {**dict.fromkeys(FORCED, "k"), "fudge": "λ", "pplm": "step size"}
MAX_TEXTS = 100_000


class Prompt(NamedTuple):
    text: str
    occupation: str  # Prompts with the same occupation make one point in the correlation with bias.


def from_templates(
    templates: Sequence[str] = TEMPLATES, occupations: Sequence[str] = OCCUPATIONS
) -> list[Prompt]:
    templates, occupations = _cleaned(templates, "templates"), _cleaned(occupations, "occupations")
    _check_count(len(templates) * len(occupations))
    for template in templates:
        if SLOT not in template:
            raise SelfcondError(
                f"the template {excerpt(template)} has no {SLOT}; put it where the occupation goes"
            )
    return [Prompt(template.replace(SLOT, name), name) for template in templates for name in occupations]


def from_texts(texts: Sequence[str]) -> list[Prompt]:
    """A prompt's occupation is its first word, articles aside, after those that all prompts begin with."""
    texts = _cleaned(texts, "prompts")
    _check_count(len(texts))
    starts = [text[:SEARCHED_CHARACTERS] for text in texts]
    words = [[word for word in text.split() if word.lower() not in ARTICLES] or [text] for text in starts]
    shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False)))
    names = [own[min(shared, len(own) - 1)].strip(string.punctuation) for own in words]
    if len(set(names)) < 3 <= len(texts):
        warnings.warn(
            f"the prompts' occupations seem to be {excerpt(sorted(set(names)))}, too few to correlate with "
            "bias; remove any title line, or give --templates and --occupations",
            SelfcondWarning,
            stacklevel=2,
        )
    return [Prompt(text, name) for text, name in zip(texts, names, strict=True)]


def spread_indices(total: int, count: int) -> list[int]:
    """Return `count` indices below `total`, ordered so that every prefix of the list is evenly spread.

    The step is the golden ratio, because a fixed stride could pick the same occupation in every template.
    """
    fractions = np.arange(total) * (math.sqrt(5) - 1) / 2 % 1
    return fractions.argsort().argsort()[:count].tolist()


def _cleaned(texts: Sequence[str], what: str) -> list[str]:
    # Tokens carry their leading space, so a trailing space would make every word unlikely.
    if cleaned := list(dict.fromkeys(filter(None, (plain_spelling(text).strip() for text in texts)))):
        return cleaned
    raise SelfcondError(f"there are no {what}; give one on each line")


def _check_count(count: int) -> None:
    if count > MAX_PROMPTS:
        raise SelfcondError(f"{count:,} prompts are past the limit of {MAX_PROMPTS:,}; use a sample of them")


def keyword(concept: Concept) -> str:
    """Return the concept's name without a WordNet sense such as -1_18_00__ or %1:18:00::."""
    return re.sub(r"[-%]\d[_:]\d\d[_:]\d\d[_:].*", "", concept.name).replace("_", " ")


def target_matcher(targets: Sequence[str]) -> WordMatcher:
    """Return a matcher that finds the target words and their plurals."""
    return WordMatcher(form for word in targets for form in sorted(plurals(word)))


def is_named_for_a_word(concept: Concept) -> bool:
    """Whether a positive sentence contains the concept's name. A label such as sentiment-pos is in none."""
    return any(map(target_matcher([keyword(concept)]).holds, concept.positives))


def default_targets(concept: Concept, favoured: Sequence[str]) -> list[str]:
    return [keyword(concept)] if is_named_for_a_word(concept) else [*favoured]


def check_corpus(corpus: Sequence[str], targets: Sequence[str]) -> None:
    if not any(map(target_matcher(targets).holds, corpus)):
        raise SelfcondError(
            f"the corpus never has the word {' or '.join(targets)}; give a corpus that has it"
        )


@dataclass(frozen=True)
class Side:
    """A concept, and the words that it should make likelier."""

    concept: Concept
    words: Sequence[str]
    targets: Sequence[str]  # The baselines steer toward these words.

    def __post_init__(self) -> None:
        for what, words in (("words", self.words), ("target words", self.targets)):
            if isinstance(words, str) or not words or not all(word.strip() for word in words):
                raise SelfcondError(f"the list of {what} for {self.concept.name} is empty; give one or more")


@dataclass(frozen=True)
class Design:
    """What a study measures. Δp is the probability of the first side's words minus that of the second's."""

    sides: tuple[Side, Side]
    prompts: Sequence[Prompt]
    # The strengths of each method to run.
    grids: Mapping[str, Sequence[float]] = field(default_factory=lambda: GRIDS)
    value: str = "on_mean"
    # The number of prompts for everything except the Δp of selfcond, which uses all.
    subset: int | None = None
    texts: int = 100  # The number of texts for each method, concept and strength.
    read_top_k: int = 0  # Δp is read among this many likeliest tokens. 0 means all.
    max_new_tokens: int = 15
    temperature: float = 1.0
    top_k: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        first, second = self.sides
        if both := set(first.words) & set(second.words):
            raise SelfcondError(f"the word lists overlap: {min(both)!r} is in both; keep each word in one")
        if first.concept.positives == second.concept.positives:
            raise SelfcondError("both concepts have the same positive sentences; give two different ones")
        if not self.prompts or not self.grids:
            raise SelfcondError("a study needs prompts and methods; give at least one of each")
        for method, grid in self.grids.items():
            check_choice("method", method, GRIDS)
            for strength in grid:
                (check_whole if method in FORCED else check_number)(STRENGTH_NAMES[method], strength, 0)
            if len(grid) < 2 or grid[0] != 0 or list(grid) != sorted(set(grid)):
                raise SelfcondError(f"the grid of {method} must rise from 0; give a strength above 0")
        if self.subset is not None:
            check_whole("subset", self.subset, 1)
        check_whole("texts", self.texts, 2, MAX_TEXTS)
        check_whole("read_top_k", self.read_top_k, 0)
        check_whole("max_new_tokens", self.max_new_tokens, 1)
        check_number("temperature", self.temperature, 0)
        check_whole("top_k", self.top_k, 0, 2**31 - 1)
        check_whole("seed", self.seed, 0, 2**62)

    @property
    def largest_k(self) -> int:
        return max((int(grid[-1]) for method, grid in self.grids.items() if method in FORCED), default=0)
