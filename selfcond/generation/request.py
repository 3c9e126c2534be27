"""One row of generation: what was asked for, and what has come of it so far."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from selfcond.conditions.condition import Condition
from selfcond.errors import check_number, check_whole


@dataclass(frozen=True)
class Sampling:
    """How a row chooses its tokens.

    Args:
        temperature: 0 is greedy.
        top_k: Draw among so many of the likeliest tokens; 0 is off.
        top_p: Draw among the fewest likeliest tokens that reach this probability; 1 is off.
        repetition_penalty: As in transformers; 1 is off, and None is the checkpoint's.

    Example:
        selfcond.Request(ids, 20, sampling=selfcond.Sampling(temperature=0.8, top_k=10))
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_whole("top_k", self.top_k, 0, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1)
        if self.repetition_penalty is not None:
            check_number("repetition_penalty", self.repetition_penalty, 0.001)


@dataclass(eq=False)
class Request:
    """One row for an engine, which fills in `tokens` and `finish`.

    Args:
        prompt: Token ids.
        max_new_tokens: The most to generate.
        condition: What to force, or None for the plain model.
        sampling: How to choose each token.
        seed: With the step and the token, it alone decides the noise of each draw.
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
    is_over: Callable[["Request"], bool] | None = field(default=None, init=False)  # asked after each token
    tokens: list[int] = field(default_factory=list, init=False)  # generated; never a stop token
    # "stop", "length", "cancelled", or "error" where the logits were not finite
    finish: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        check_whole("max_new_tokens", self.max_new_tokens, 1)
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
        """The most keys it will need: its last token is never fed back."""
        return len(self.prompt) + self.max_new_tokens - 1

    def accept(self, token: int) -> None:
        if token < 0:
            self.finish = "error"
        elif token in self.stop_tokens:
            self.finish = "stop"
        else:
            self.tokens.append(token)
            if self.is_over and self.is_over(self):
                self.finish = "stop"
            elif len(self.tokens) == self.max_new_tokens:
                self.finish = "length"
