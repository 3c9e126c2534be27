"""`Sampling`: how tokens are chosen. It needs no torch, so the command line can check it at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from selfcond.errors import SelfcondError, check_number, check_whole
from selfcond.io.reading import excerpt

MOST_ALTERNATIVES = 20


@dataclass(frozen=True)
class Sampling:
    """How a row chooses its tokens, and which log-probabilities it keeps.

    The settings act in this order: the bias, the three penalties, the temperature, top-k, top-p and min-p.

    Args:
        temperature: The logits are divided by it; 0 is greedy decoding.
        top_k: Sample from this many of the likeliest tokens; 0 turns it off.
        top_p: Sample from the fewest likeliest tokens whose probabilities add up to this; 1 turns it off.
        repetition_penalty: As in transformers; 1 turns it off, and None takes the checkpoint's value.
        presence_penalty: Subtracted from the logit of each token that the row has generated.
        frequency_penalty: Subtracted from a token's logit once for each time that the row has generated it.
        min_p: Drop the tokens below this fraction of the likeliest token's probability; 0 turns it off.
        logit_bias: Added to the logits, by token id.
        logprobs: Keep each new token's log-probability.
        top_logprobs: Also keep the log-probabilities of this many of the likeliest tokens, up to 20.
        echo: Keep log-probabilities for the prompt's tokens too. A request may then ask for no new token.

    Example:
        selfcond.generate(model, tokenizer, "Once", sampling=selfcond.Sampling(temperature=0.8, top_k=10))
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


def check_sampling(sampling: object) -> None:
    if not isinstance(sampling, Sampling):
        raise SelfcondError(f"sampling is of type {type(sampling).__name__}; give a selfcond.Sampling")
