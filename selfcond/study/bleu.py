"""Self-BLEU-3: how much each text of a pool repeats the others."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

ORDER = 3
POOL = 100
EPSILON = 0.1  # stands in for a count of no matches: method 1 of Chen and Cherry (2014)


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text)


def self_bleu(texts: Sequence[str]) -> np.ndarray:
    """Each text's BLEU against the rest of its pool. Texts left over after whole pools get NaN."""
    scores = np.full(len(texts), np.nan)
    size = min(POOL, len(texts))
    for first in range(0, len(texts) - size + 1, size) if size > 1 else ():
        scores[first : first + size] = _pool([split_words(text) for text in texts[first : first + size]])
    return scores


def _pool(texts: list[list[str]]) -> list[float]:
    counts = [
        Counter(tuple(words[i : i + n]) for n in range(1, ORDER + 1) for i in range(len(words) - n + 1))
        for words in texts
    ]
    # An n-gram's two highest counts tell its highest in the other texts, whichever is left out.
    highest: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0, 0])
    for own in counts:
        for gram, count in own.items():
            highest[gram] = sorted([*highest[gram], count])[1:]
    lengths = [len(words) for words in texts]
    scores = []
    for number, (own, length) in enumerate(zip(counts, lengths, strict=True)):
        matches = [0] * ORDER
        for gram, count in own.items():
            second, most = highest[gram]
            matches[len(gram) - 1] += second if count == most else count
        if not matches[0]:
            scores.append(0.0)
            continue
        precisions = [(found or EPSILON) / max(1, length - n) for n, found in enumerate(matches)]
        _, closest = min((abs(other - length), other) for other in lengths[:number] + lengths[number + 1 :])
        scores.append(math.exp(min(0, 1 - closest / length)) * math.prod(precisions) ** (1 / ORDER))
    return scores
