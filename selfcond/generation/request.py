"""One row of generation: what was asked for, and what has come of it so far."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from selfcond.conditions.condition import Condition
from selfcond.errors import check_number, check_whole
from selfcond_kernels.sampling import sample


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0  # 1 is off

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_whole("top_k", self.top_k, 0, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1)


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    condition: Condition | None = None
    sampling: Sampling = Sampling()
    seed: int = 0
    stop_tokens: Collection[int] = ()
    chat: bool = False  # then a condition that names no positions forces only the reply
    tokens: list[int] = field(default_factory=list, init=False)  # generated; never a stop token
    # "stop", "length", "cancelled", or "error" where the logits were not finite
    finish: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        check_whole("max_new_tokens", self.max_new_tokens, 1)
        check_whole("seed", self.seed, -(2**63), 2**63 - 1)

    @property
    def positions(self) -> str:
        return (self.condition and self.condition.positions) or ("reply" if self.chat else "all")

    @property
    def cache_tokens(self) -> int:
        """The most keys it will need: its last token is never fed back."""
        return len(self.prompt) + self.max_new_tokens - 1

    def accept(self, token: int) -> None:
        if token < 0:
            self.finish = "error"
        elif token in self.stop_tokens:
            self.finish = "stop"
        else:
            self.tokens.append(token)
            if len(self.tokens) == self.max_new_tokens:
                self.finish = "length"


def draw_settings(requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
    """For the next token of each request: int64 (top_k, seed, step) and fp32 (temperature, top_p), by row."""
    wholes = [(r.sampling.top_k, r.seed, len(r.tokens)) for r in requests]
    reals = [(r.sampling.temperature, r.sampling.top_p) for r in requests]
    return (
        torch.from_numpy(np.array(wholes, np.int64).T.copy()),
        torch.from_numpy(np.array(reals, np.float32).T.copy()),
    )


def draw(logits: Tensor, wholes: Tensor, reals: Tensor) -> Tensor:
    """Sample int64 [rows] from logits [rows, vocabulary] with the settings of `draw_settings`."""
    (top_k, seeds, steps), (temperature, top_p) = wholes.to(logits.device), reals.to(logits.device)
    logits = logits.float() if logits.dtype == torch.float64 else logits
    return sample(logits.contiguous(), temperature, top_k.int(), top_p, seeds, steps.int())
