"""What FUDGE's predictor learns from: texts with a label for each prefix."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from selfcond.concepts import Concept
from selfcond.concepts.words import WordMatcher
from selfcond.model.anatomy import Tokenizer
from selfcond.study.design import target_matcher

PIECE = 64  # tokens; a longer text is cut into pieces
# A tokenizer needs a hundred times a text's size, so a very long one goes in parts, cut before a space.
_PART = re.compile(r".{1,4000}(?= |\Z)|.{1,4000}", re.DOTALL)


class Example(NamedTuple):
    ids: list[int]
    labels: list[bool]  # for the prefix that ends at each token


def examples_for(
    tokenizer: Tokenizer, concept: Concept, targets: Sequence[str], corpus: Sequence[str] | None = None
) -> list[Example]:
    """From `corpus` if there is one, else from the concept's sentences."""
    matcher = target_matcher(targets)
    if corpus is not None:
        return _by_word(tokenizer, corpus, matcher)
    if has_keyword(concept, targets):
        return _by_word(tokenizer, concept.sentences, matcher)
    # No word marks a concept such as sentiment, so every prefix has its sentence's label.
    return [
        Example(ids[first : first + PIECE], [label] * len(ids[first : first + PIECE]))
        for sentence, label in zip(concept.sentences, concept.labels, strict=True)
        for ids in (_encode(tokenizer, part) for part in _PART.findall(sentence))
        for first in range(0, len(ids), PIECE)
    ]


def has_keyword(concept: Concept, targets: Sequence[str]) -> bool:
    """Whether the targets mark the concept: they are in most positives and few negatives."""
    holds = target_matcher(targets).holds
    positives, negatives = (
        sum(map(holds, texts)) / len(texts) for texts in (concept.positives, concept.negatives)
    )
    return positives > 0.5 > negatives


def _by_word(tokenizer: Tokenizer, texts: Sequence[str], matcher: WordMatcher) -> list[Example]:
    """A prefix is positive if a target is in its piece of the text, from the prefix's last token on."""
    examples = []
    for text in (part for whole in texts for part in _PART.findall(whole)):
        ids = _encode(tokenizer, text)
        ends = [len(_encode(tokenizer, text[:end])) for end in matcher.ends(text)]  # just past each target
        for first in range(0, len(ids), PIECE):
            piece = ids[first : first + PIECE]
            end = max((end for end in ends if end <= first + PIECE), default=0)
            examples.append(Example(piece, [first + i < end for i in range(len(piece))]))
    return examples


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
