"""How much of a concept a text holds, from 0 to 1."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from selfcond.concepts.words import WordMatcher
from selfcond.experts.table import Experts
from selfcond.model.anatomy import Tokenizer
from selfcond.steering.detector.scoring import score

Judge = Callable[[list[str]], Sequence[float] | np.ndarray]  # texts, none of them blank -> their presence


class WordJudge:
    """1 for a text that holds any of the words, whole and in any case. A * at either end leaves it open."""

    def __init__(self, words: Sequence[str]) -> None:
        self.matcher = WordMatcher(words)

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([self.matcher.holds(text) for text in texts], float)


def expert_judge(model: torch.nn.Module, tokenizer: Tokenizer, experts: Experts) -> Judge:
    """`selfcond.score`, held between 0 and 1."""
    rate = partial(score, model, tokenizer, experts, by_token=False, truncate=True)
    rate([])  # refuses a table that cannot score
    return lambda texts: np.nan_to_num(rate(texts)).clip(0, 1)
