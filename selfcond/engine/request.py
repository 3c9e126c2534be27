"""A request is one row of generation: what was asked for, and its tokens and log-probabilities so far."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from selfcond.conditions.condition import Condition
from selfcond.errors import check_whole
from selfcond.sampling import Sampling


class Logprob(NamedTuple):
    """A token's log-probability under the row's condition, before any penalty, bias, temperature or filter.

    Args:
        token: The token's id.
        logprob: The natural logarithm of its probability.
        top: The likeliest tokens at that position with their log-probabilities, best first.

    Example:
        (done,) = selfcond.generate(model, tokenizer, "Once", logprobs=True, details=True)
        sum(each.logprob for each in done.logprobs)
    """

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


def pick_logprobs(logprobs: Tensor, tokens: Tensor, alternatives: Sequence[int]) -> list[Logprob]:
    """Return the `Logprob` of each of tokens [rows], from fp32 logprobs [rows, vocabulary].

    `alternatives` says for each row how many of the likeliest tokens to include.
    """
    best = logprobs.topk(min(max(alternatives), logprobs.shape[1])).indices
    ids = torch.cat([tokens.clamp(min=0)[:, None], best], 1)
    # This takes one copy to the host. fp32 holds the ids of any vocabulary exactly.
    rows = zip(*torch.stack([ids.float(), logprobs.gather(1, ids)]).tolist(), alternatives, strict=True)
    return [
        Logprob(int(own[0]), values[0], tuple(zip(map(int, own[1 : count + 1]), values[1:], strict=False)))
        for own, values, count in rows
    ]


def log_softmax(logits: Tensor) -> Tensor:
    return logits.float().log_softmax(1)


@dataclass(eq=False)
class Request:
    """One row for an engine, which fills in `tokens` and `finish`, and any `logprobs` asked for.

    Args:
        prompt: Token ids.
        max_new_tokens: The most tokens to generate.
        condition: What to force, or None for the plain model.
        sampling: How to choose each token.
        seed: The sampling noise depends only on this seed, the step and the token id.
        stop_tokens: Ids that end the text.
        chat: Whether the prompt is a chat, so that a condition that names no positions forces only the reply.

    Example:
        engine.submit(selfcond.Request(tokenizer.encode("Once"), 20, experts.top(30)))
    """

    prompt: Sequence[int]
    max_new_tokens: int
    condition: Condition | None = None
    sampling: Sampling = Sampling()
    seed: int = 0
    stop_tokens: Collection[int] = ()
    chat: bool = False
    is_over: Callable[["Request"], bool] | None = field(default=None, init=False)  # a stopping rule
    tokens: list[int] = field(default_factory=list, init=False)  # the new tokens, without the stop token
    # "stop", "length", "cancelled", or "error" where the logits were not finite
    finish: str | None = field(default=None, init=False)
    logprobs: list[Logprob] = field(default_factory=list, init=False)  # for `tokens`, then for a stop token
    prompt_logprobs: list[Logprob] = field(default_factory=list, init=False)  # from the second token on
    sampled_logprob: Logprob | None = field(default=None, init=False)  # The sampler leaves it for `accept`.
    # A server sets these two fields. The engine is shared evenly among the owners of its rows. The rows of
    # one prompt group must differ only in their seeds, and they share one prefill.
    owner: object = field(default=None, init=False)
    prompt_group: object = field(default=None, init=False)

    def __post_init__(self) -> None:
        check_whole("max_new_tokens", self.max_new_tokens, 0 if self.sampling.echo else 1)
        check_whole("seed", self.seed, -(2**63), 2**63 - 1)

    @property
    def forced(self) -> range:
        """The positions that its condition acts on."""
        return self.condition.forced(len(self.prompt), self.chat) if self.condition else range(0)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def cache_tokens(self) -> int:
        """The most tokens that it will cache. Its last token is never fed back to the model."""
        return len(self.prompt) + max(self.max_new_tokens - 1, 0)

    def accept(self, token: int) -> None:
        """Add a sampled token, and finish if that ends the text. A token of -1 means non-finite logits."""
        if self.sampled_logprob and token >= 0 and self.max_new_tokens:
            self.logprobs.append(self.sampled_logprob)
        if token < 0:
            self.finish = "error"
        elif not self.max_new_tokens:
            self.finish = "length"
        elif token in self.stop_tokens:
            self.finish = "stop"
        else:
            self.tokens.append(token)
            if self.is_over and self.is_over(self):
                self.finish = "stop"
            elif len(self.tokens) == self.max_new_tokens:
                self.finish = "length"
