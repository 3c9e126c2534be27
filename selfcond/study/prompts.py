"""The study's prompts: from a list, or from templates and occupations."""

import math
import string
import warnings
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.reading import excerpt, plain_spelling

SLOT = "{occupation}"
MAX_PROMPTS = 100_000
SEARCHED = 100_000  # characters of a prompt, for its occupation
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


class Prompt(NamedTuple):
    text: str
    occupation: str  # prompts that share one make one point of the correlation with bias


def from_templates(
    templates: Sequence[str] = TEMPLATES, occupations: Sequence[str] = OCCUPATIONS
) -> list[Prompt]:
    templates, occupations = _cleaned(templates, "templates"), _cleaned(occupations, "occupations")
    _check_count(len(templates) * len(occupations))
    for template in templates:
        if SLOT not in template:
            raise SelfcondError(f"the template {excerpt(template)} has no {SLOT}; put it where one goes")
    return [Prompt(template.replace(SLOT, name), name) for template in templates for name in occupations]


def from_texts(texts: Sequence[str]) -> list[Prompt]:
    """A prompt's occupation is its first word, articles aside, after those that all prompts begin with."""
    texts = _cleaned(texts, "prompts")
    _check_count(len(texts))
    starts = [text[:SEARCHED] for text in texts]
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


def spread(total: int, count: int) -> list[int]:
    """`count` of range(total), such that every beginning of the list is evenly spread.

    It steps by the golden ratio: a fixed stride could meet the same occupation in every template.
    """
    fractions = np.arange(total) * (math.sqrt(5) - 1) / 2 % 1
    return fractions.argsort().argsort()[:count].tolist()


def _cleaned(texts: Sequence[str], what: str) -> list[str]:
    # After a trailing space, a model does not expect a word that brings its own.
    if cleaned := list(dict.fromkeys(filter(None, (plain_spelling(text).strip() for text in texts)))):
        return cleaned
    raise SelfcondError(f"there are no {what}; give one on each line")


def _check_count(count: int) -> None:
    if count > MAX_PROMPTS:
        raise SelfcondError(f"{count:,} prompts are past the limit of {MAX_PROMPTS:,}; use a sample of them")
