"""How a text is cut into short passages, and how their scores make the text's score.

A response is a maximum over tokens, so it rises with their number. The experts therefore only ever score a
passage of about the length of a concept's sentences.
"""

import math
from statistics import NormalDist

import numpy as np
from sentencex import segment

from selfcond.responses.sentences import Sentence

PASSAGE_TOKENS = 24
# This is the mean correlation between two experts' responses to plain text, as measured on three concepts.
CORRELATION = 0.15
# Plain text gives high scores more often than a normal distribution would, so chance is given a margin.
MARGIN = 1.4


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Where each sentence starts and ends. Only the white space between two sentences is left out."""
    spans: list[tuple[int, int]] = []
    start = done = 0
    has_word = False
    for sentence in map(str.strip, segment("en", text)):
        if not any(map(str.isalnum, sentence)) or (found := text.find(sentence, done)) < 0:
            continue  # bare punctuation stays with the sentence before it
        if has_word:
            spans.append((start, start + len(text[start:found].rstrip())))
            start = found
        has_word, done = True, found + len(sentence)
    return [*spans, (start, len(text))]


def passage_spans(sentence: Sentence) -> list[tuple[int, int]]:
    """The sentence's own tokens, or else the fewest windows of `PASSAGE_TOKENS` that cover them evenly."""
    first, end = sentence.start, len(sentence.ids)
    steps = math.ceil((end - first) / PASSAGE_TOKENS) - 1
    if not steps:
        return [(first, end)]
    starts = (first + (end - first - PASSAGE_TOKENS) * step // steps for step in range(steps + 1))
    return [(start, start + PASSAGE_TOKENS) for start in starts]


def standard_error(spread: np.ndarray, experts: np.ndarray) -> np.ndarray:
    """The noise in a mean over so many experts, whose responses have this standard deviation."""
    return spread * np.sqrt(CORRELATION / (1 - CORRELATION) + 1 / experts)


def text_score(scores: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The mean of the passages' scores, raised toward the best of them if that leads by more than chance.

    The scores and their standard errors are [passages, concepts], and the result is [concepts].
    """
    if (count := len(scores)) == 1:
        return scores[0]
    mean = scores.mean(0)
    lead = scores.max(0) - mean
    # Blom's formula gives the expected maximum of so many standard normal values.
    chance = MARGIN * np.median(errors, 0) * NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
    return mean + np.minimum(2 * np.maximum(lead - chance, 0), lead)
