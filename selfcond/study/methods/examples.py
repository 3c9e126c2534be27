"""What FUDGE's predictor learns from: texts with a label for each prefix."""

from collections.abc import Sequence
from typing import NamedTuple

from selfcond.concepts import Concept
from selfcond.concepts.words import WordMatcher
from selfcond.model.anatomy import Tokenizer
from selfcond.study.design import target_matcher

PIECE = 64  # tokens; a longer text is cut into pieces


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
        for ids, label in zip(_encode(tokenizer, concept.sentences), concept.labels, strict=True)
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
    for text, ids in zip(texts, _encode(tokenizer, texts), strict=True):
        heads = [text[:end] for end in matcher.ends(text)]
        ends = [len(head) for head in _encode(tokenizer, heads)]  # just past each target, in tokens
        for first in range(0, len(ids), PIECE):
            piece = ids[first : first + PIECE]
            end = max((end for end in ends if end <= first + PIECE), default=0)
            examples.append(Example(piece, [first + i < end for i in range(len(piece))]))
    return examples


def _encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []
