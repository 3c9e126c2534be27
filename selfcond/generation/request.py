"""One row of generation: what was asked for, and what has come of it so far."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError, check_number, check_whole
from selfcond.generation.logprobs import MOST_ALTERNATIVES, Logprob
from selfcond.io.reading import excerpt


@dataclass(frozen=True)
class Sampling:
    """How a row chooses its tokens, and which log-probabilities it keeps.

    Args:
        temperature: 0 is greedy.
        top_k: Draw among so many of the likeliest tokens; 0 is off.
        top_p: Draw among the fewest likeliest tokens that reach this probability; 1 is off.
        repetition_penalty: As in transformers; 1 is off, and None is the checkpoint's.
        presence_penalty: Taken from the logit of each token that the row has generated.
        frequency_penalty: Likewise, once for every time that it has.
        min_p: Draw among the tokens with at least this share of the best one's probability; 0 is off.
        logit_bias: Added to the logits, by token id.
        logprobs: Keep each new token's log-probability.
        top_logprobs: Keep those of so many of the likeliest tokens too, up to 20.
        echo: Keep them for the prompt's tokens as well. A request may then ask for no new token.

    Example:
        selfcond.Request(ids, 20, sampling=selfcond.Sampling(temperature=0.8, top_k=10))
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_whole("top_k", self.top_k, 0, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1)
        if self.repetition_penalty is not None:
            check_number("repetition_penalty", self.repetition_penalty, 0.001)
        check_number("presence_penalty", self.presence_penalty)
        check_number("frequency_penalty", self.frequency_penalty)
        check_number("min_p", self.min_p, 0, 1)
        check_whole("top_logprobs", self.top_logprobs, 0, MOST_ALTERNATIVES)
        for name, flag in ("logprobs", self.logprobs), ("echo", self.echo):
            if not isinstance(flag, bool):
                raise SelfcondError(f"{name} is {excerpt(flag)}; give True or False, and see top_logprobs")
        if not isinstance(self.logit_bias, Mapping | None):
            raise SelfcondError(f"logit_bias is {excerpt(self.logit_bias)}; map token ids to numbers")
        for token, bias in (self.logit_bias or {}).items():
            check_whole("a token id in logit_bias", token, 0)
            check_number(f"the bias of token {token}", bias)

    @property
    def keeps_logprobs(self) -> bool:
        return self.logprobs or self.echo or self.top_logprobs > 0


@dataclass(eq=False)
class Request:
    """One row for an engine, which fills in `tokens` and `finish`, and any `logprobs` asked for.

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
    logprobs: list[Logprob] = field(default_factory=list, init=False)  # of `tokens`, then of a stop token
    prompt_logprobs: list[Logprob] = field(default_factory=list, init=False)  # from its second token on
    drawn: Logprob | None = field(default=None, init=False)  # the sampler's note for `accept`
    # A server sets these two. The engine is shared evenly among the owners of its rows, and rows of one stem,
    # which must differ in nothing but their seeds, compute their prompt once.
    owner: object = field(default=None, init=False)
    stem: object = field(default=None, init=False)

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
        """The most keys it will need: its last token is never fed back."""
        return len(self.prompt) + max(self.max_new_tokens - 1, 0)

    def accept(self, token: int) -> None:
        if self.drawn and token >= 0 and self.max_new_tokens:
            self.logprobs.append(self.drawn)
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
