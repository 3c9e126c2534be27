"""The exact probability that a method's next word is in each of two lists."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.model.anatomy import Tokenizer
from selfcond.study.methods.base import Method, Strength, Tokens, not_finite, word_tokens

Word = tuple[int, ...]


def encode_words(tokenizer: Tokenizer, first: Sequence[str], second: Sequence[str]) -> list[list[Word]]:
    """Both lists as tokens. A word that goes on from another of its list is already counted with that one."""
    lists = [{word_tokens(tokenizer, word): word for word in words} for words in (first, second)]
    for one, word in lists[0].items():
        for other, rival in lists[1].items():
            if one == other:
                raise SelfcondError(f"{word!r} and {rival!r} are one word to this model; keep it in one list")
            if _begins(one, other) or _begins(other, one):
                message = f"{word!r} and {rival!r} begin with the same tokens, so the shorter counts both"
                warnings.warn(message, SelfcondWarning, stacklevel=2)
    return [sorted(w for w in words if not any(_begins(other, w) for other in words)) for words in lists]


def word_probabilities(
    method: Method,
    prompts: Sequence[Tokens],
    strengths: Sequence[Strength],
    lists: Sequence[Sequence[Word]],
    top_k: int = 0,
) -> Tensor:
    """float64 [rows, lists]. A word's probability is the product of its tokens', each given those before."""
    total = torch.zeros(len(prompts), len(lists), dtype=torch.float64)
    pending = [(column, word) for column, words in enumerate(lists) for word in words]
    while pending:  # one pass serves every word that lies along the longest
        tail = max((word[:-1] for _, word in pending), key=len)
        log_p = _log_probabilities(method.logits(prompts, strengths, tail), top_k)
        for column, word in pending:
            if word[:-1] == tail[: len(word) - 1]:
                total[:, column] += log_p[:, list(range(len(word))), list(word)].cpu().double().sum(1).exp()
        pending = [(column, word) for column, word in pending if word[:-1] != tail[: len(word) - 1]]
    if not total.isfinite().all():
        raise not_finite()
    return total


def _log_probabilities(logits: Tensor, top_k: int) -> Tensor:
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf)
    return logits.log_softmax(-1)


def _begins(short: Word, long: Word) -> bool:
    return len(short) < len(long) and long[: len(short)] == short
