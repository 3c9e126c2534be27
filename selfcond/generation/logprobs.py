"""The model's log-probabilities of chosen tokens, and of the likeliest ones."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MOST_ALTERNATIVES = 20


class Logprob(NamedTuple):
    """Under the row's condition, and before any penalty, bias, temperature or cut.

    Args:
        token: Its id.
        logprob: The natural logarithm of its probability.
        top: The likeliest tokens in its place with their own, best first.

    Example:
        (done,) = selfcond.generate(model, tokenizer, "Once", logprobs=True, details=True)
        sum(each.logprob for each in done.logprobs)
    """

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


def pick_logprobs(logprobs: Tensor, tokens: Tensor, alternatives: Sequence[int]) -> list[Logprob]:
    """From fp32 logprobs [rows, vocabulary] and tokens [rows], with so many alternatives in each row."""
    best = logprobs.topk(min(max(alternatives), logprobs.shape[1])).indices
    ids = torch.cat([tokens.clamp(min=0)[:, None], best], 1)
    # One copy to the host; fp32 holds the ids of any vocabulary exactly.
    rows = zip(*torch.stack([ids.float(), logprobs.gather(1, ids)]).tolist(), alternatives, strict=True)
    return [
        Logprob(int(own[0]), values[0], tuple(zip(map(int, own[1 : count + 1]), values[1:], strict=False)))
        for own, values, count in rows
    ]


def log_softmax(logits: Tensor) -> Tensor:
    return logits.float().log_softmax(1)
