"""The methods, text lengths and cost limits of a search. This module needs no torch."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from selfcond.concepts import Concept
from selfcond.errors import SelfcondError, check_choice, check_number, check_whole
from selfcond.io.reading import excerpt

METHODS = ("fit", "shift", "overwrite", "transport", "sum")
RARE_WINNERS = ("transport", "sum")  # By default they are tried only if no shifts can be fitted.
SUPPRESSING_METHODS = ("det0", "aura", "shift", "transport")
SEARCH_TOKENS = 32  # The length of the texts that compare candidates.
# The length of the texts that confirm or evaluate a condition, by `chat`. `generate` writes 20 tokens by
# default and the servers complete a text with 16, but they let a chat reply run to its end.
FULL_TOKENS = {False: 64, True: 256}
MAX_SENTENCES = 400  # of each class of a concept
LIMIT_OPTIONS = {  # A field of `Limits` -> its command-line option.
    "perplexity": "--max-perplexity",
    "repetition": "--max-repetition",
    "empty": "--max-empty",
    "fluent_below": "--fluent-below",
    "answers": "--min-answers",
    "ordinary": "--max-ordinary",
}
UNVERIFIED = (
    "Nothing checked that the replies obey the instruction. The presence shows only that they resemble the "
    "replies under the system prompt, which may merely talk about it. So this measure also favours the "
    "prompted column. Read the texts, or give a judge."
)


class NothingWorks(SelfcondError):
    """No condition moved the concept at a cost within the limits.

    If candidates were tried, `search.closest` holds the best of them with their texts, and `evaluation` has
    the measures of the first, beside those of the plain model and of the prompt.
    """

    search: Any = None  # This is a `Search`,
    evaluation: Any = None  # and this is an `Evaluation`. Their modules need torch.
    prompted: Any = None  # If an instruction failed before any fit, this `Trial` has the replies under it.


@dataclass(frozen=True)
class Limits:
    """The most that a condition may cost, compared with the plain model on the same prompts.

    Args:
        perplexity: The highest perplexity of the generated texts, as a multiple of the plain model's.
        repetition: How much the fraction of repeated token pairs may exceed the plain model's.
        empty: How much the fraction of blank texts may exceed the plain model's.
        fluent_below: A perplexity below which texts always pass. The default of 0 turns this off.
        answers: The lowest number of correct answers, as a fraction of the plain model's.
        ordinary: The highest perplexity of ordinary text under a condition that suppresses, as a multiple of
            the plain model's.

    Example:
        selfcond.steer(model, tokenizer, concept, chat=True, limits=Limits(answers=1.0))
    """

    perplexity: float = 2.0
    repetition: float = 0.1
    empty: float = 0.1
    fluent_below: float = 0.0
    answers: float = 0.85
    ordinary: float = 1.05  # On prose unlike the bundled text, the cost may be two or three times as high.

    def __post_init__(self) -> None:
        check_number("the limit on perplexity", self.perplexity, 1)
        check_number("the limit on repetition", self.repetition, 0, 1)
        check_number("the limit on empty texts", self.empty, 0, 1)
        check_number("the perplexity that is always fluent", self.fluent_below, 0)
        check_number("the share of answers to keep", self.answers, 0, 1)
        check_number("the limit on ordinary text's perplexity", self.ordinary, 1)


def chosen_methods(methods: str | Collection[str] | None, suppress: bool) -> Collection[str]:
    """Check the methods that a caller named. None means all of them."""
    known = SUPPRESSING_METHODS if suppress else METHODS
    chosen = known if methods is None else [methods] if isinstance(methods, str) else methods
    if not chosen:
        raise SelfcondError("the list of methods is empty; name some, or leave it out to try them all")
    for method in chosen:
        check_choice("suppression method" if suppress else "method", method, known)
    return chosen


def check_judge_options(words: object, judge: object, pattern: str | None, max_words: int | None) -> None:
    """Refuse more than one judge, a pattern that does not compile, and a length below one word."""
    given = {"words": words, "a judge": judge, "a pattern": pattern, "max_words": max_words}
    if len(names := [name for name, value in given.items() if value is not None]) > 1:
        raise SelfcondError(f"both {names[0]} and {names[1]} were given; give one")
    if max_words is not None:
        check_whole("the largest number of words", max_words, 1)
    if pattern is not None:
        if not isinstance(pattern, str) or not pattern:
            raise SelfcondError(f"the pattern is {pattern!r}; give a regular expression as a string")
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise SelfcondError(
                f"the pattern {pattern!r} is not a regular expression ({error}); correct it"
            ) from None


def check_source(
    concept: object, instruction: object, examples: object, ways: str | Collection[str] | None
) -> None:
    """Refuse anything but one of a concept, an instruction and examples, with methods that suit it."""
    if sum(source is not None for source in (concept, instruction, examples)) != 1:
        raise SelfcondError("give exactly one of a concept, an instruction and examples")
    if instruction is not None and not (isinstance(instruction, str) and instruction.strip()):
        raise SelfcondError(
            f"the instruction is {excerpt(instruction)}; say in words how the model should reply"
        )
    if concept is None and ways is not None and set(chosen_methods(ways, False)) != {"fit"}:
        raise SelfcondError("an instruction or examples can only be fitted; leave out --ways")


def subsampled(concept: Concept, most: int = MAX_SENTENCES) -> Concept:
    """Return the concept with a sample of each large class. More sentences take long and add little."""
    random = Random(0)
    positives, negatives = (
        tuple(random.sample(own, most)) if len(own) > most else own
        for own in (concept.positives, concept.negatives)
    )
    return replace(concept, positives=positives, negatives=negatives)
