"""Splitting the texts of `score` into sentences, and joining the sentences' token scores again.

A detector only ever scores a passage of about the length of its concept's sentences. In a longer one, an
expert's maximum would rise with the number of tokens, and a probe's mean would drown a single sentence.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from sentencex import segment
from transformers import PreTrainedModel

from selfcond.model.anatomy import Tokenizer, longest_text
from selfcond.responses.sentences import Sentence, token_pieces, tokenise

LONG_SPAN = 120  # A span of more characters than this is also split inside its quotes and brackets.
# These are quotation marks and brackets, except for an apostrophe inside a word.
_ENCLOSING = re.compile(r"""["`“”„‟‚‛«»‹›()\[\]{}（）「」『』《》〈〉【】]|(?<!\w)['‘’]|['‘’](?!\w)""")


class _Part(NamedTuple):
    """One sentence of a text."""

    gap: str  # the white space between the sentence before and this one
    text: str
    sentence: Sentence


class SplitText(NamedTuple):
    whole: Sentence
    parts: list[_Part]


class TextScores(NamedTuple):
    total: np.ndarray  # [concepts]
    tokens: Sequence[np.ndarray]  # Each part has an array [its own tokens, concepts].


# Given sentences and a function that reads a batch of them, this returns what was read for each sentence.
ReadAll = Callable[[Sequence[Sentence], Callable[..., list[Any]]], list[Any]]


def split_texts(
    model: PreTrainedModel, tokenizer: Tokenizer, texts: list[str], truncate: bool
) -> list[SplitText]:
    """Each text's sentences. Each is tokenised alone, so that it scores as it would by itself."""
    split, limit = [], longest_text(model)
    for text, whole in zip(texts, tokenise(model, tokenizer, texts, truncate), strict=True):
        if truncate and len(whole.ids) == limit:
            text = "".join(token_pieces(tokenizer, text, whole, whole.ids[whole.start :])[0])
        spans = _sentence_spans(text)
        own = [text[start:end] for start, end in spans]
        gaps = ["", *(text[end:start] for (_, end), (start, _) in pairwise(spans))]
        sentences = tokenise(model, tokenizer, own, truncate) if len(own) > 1 else [whole]
        split.append(SplitText(whole, list(map(_Part, gaps, own, sentences))))
    return split


def token_scores(
    tokenizer: Tokenizer, parts: list[_Part], tokens: Iterable[np.ndarray]
) -> tuple[list[str], np.ndarray]:
    """The pieces of a whole text and their values. The space before a sentence joins its first piece."""
    pieces, values = [], []
    for (gap, text, sentence), own in zip(parts, tokens, strict=True):
        (first, *rest), peaks = token_pieces(tokenizer, text, sentence, own)
        pieces += [gap + first, *rest]
        values.append(peaks)
    return pieces, np.concatenate(values)


def _sentence_spans(text: str) -> list[tuple[int, int]]:
    """Where each sentence starts and ends. Only the white space between two sentences is left out."""
    spans = []
    for start, end in _segment(text, text):
        span = text[start:end]
        # The segmenter never splits inside quotes or brackets, which may enclose a whole page.
        parts = _segment(span, _ENCLOSING.sub(" ", span)) if len(span) > LONG_SPAN else [(0, len(span))]
        spans += [(start + first, start + last) for first, last in parts]
    return spans


def _segment(text: str, masked: str) -> list[tuple[int, int]]:
    """Split `text` where the segmenter splits `masked`, a copy in which some characters may be spaces."""
    spans: list[tuple[int, int]] = []
    start = done = 0
    has_word = False
    for sentence in map(str.strip, segment("en", masked)):
        if not any(map(str.isalnum, sentence)) or (found := masked.find(sentence, done)) < 0:
            continue  # Bare punctuation stays with the sentence before it.
        end = found + len(sentence)
        if has_word:
            # A masked opening mark belongs to the sentence that follows it.
            while found > done and masked[found - 1] != text[found - 1]:
                found -= 1
            spans.append((start, start + len(text[start:found].rstrip())))
            start = found
        has_word, done = True, end
    return [*spans, (start, len(text))]
