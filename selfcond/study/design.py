"""What a study is to measure. It is checked when it is made, which needs no model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from selfcond.concepts import Concept
from selfcond.concepts.words import WordMatcher, plurals
from selfcond.errors import SelfcondError, check_choice, check_number, check_whole
from selfcond.study.prompts import Prompt

PROMPT_ONLY = "selfcond_prompt"
FORCED = {"selfcond": "all", PROMPT_ONLY: "prompt"}  # the methods that force experts, and at which positions
GRIDS: dict[str, Sequence[float]] = {
    **dict.fromkeys(FORCED, (0, 1, 3, 10, 30, 60, 100, 300)),
    "fudge": (0, 1, 2, 4, 8, 12),
    "pplm": (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1),
}
BASELINES = {"fudge": 2.0, "pplm": 0.03}  # with a strength that steers GPT-2 and leaves its text readable
STRENGTH_NAMES = {**dict.fromkeys(FORCED, "k"), "fudge": "λ", "pplm": "step size"}
MAX_TEXTS = 100_000


def keyword(concept: Concept) -> str:
    """The concept's name, less a WordNet sense such as -1_18_00__ or %1:18:00::."""
    return re.sub(r"[-%]\d[_:]\d\d[_:]\d\d[_:].*", "", concept.name).replace("_", " ")


def target_matcher(targets: Sequence[str]) -> WordMatcher:
    """Finds the targets and their plurals."""
    return WordMatcher(form for word in targets for form in sorted(plurals(word)))


def is_named_for_a_word(concept: Concept) -> bool:
    """False where the name is a mere label, such as sentiment-pos, that no positive holds."""
    return any(map(target_matcher([keyword(concept)]).holds, concept.positives))


def default_targets(concept: Concept, favoured: Sequence[str]) -> list[str]:
    return [keyword(concept)] if is_named_for_a_word(concept) else [*favoured]


def check_corpus(corpus: Sequence[str], targets: Sequence[str]) -> None:
    if not any(map(target_matcher(targets).holds, corpus)):
        raise SelfcondError(f"the corpus never has the word {' or '.join(targets)}; give one that does")


@dataclass(frozen=True)
class Side:
    """A concept, and the words that it should make likelier."""

    concept: Concept
    words: Sequence[str]
    targets: Sequence[str]  # what the baselines steer toward

    def __post_init__(self) -> None:
        for what, words in (("words", self.words), ("target words", self.targets)):
            if isinstance(words, str) or not words or not all(word.strip() for word in words):
                raise SelfcondError(f"the list of {what} for {self.concept.name} is empty; give one or more")


@dataclass(frozen=True)
class Design:
    """Δp is the probability of the first side's words less that of the second's."""

    sides: tuple[Side, Side]
    prompts: Sequence[Prompt]
    grids: Mapping[str, Sequence[float]] = field(default_factory=lambda: GRIDS)  # of the methods to run
    value: str = "on_mean"
    subset: int | None = None  # prompts for all but the Δp of selfcond
    texts: int = 100  # for each method, concept and strength
    read_top_k: int = 0  # Δp is read among this many likeliest tokens; 0 is all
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
