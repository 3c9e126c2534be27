"""How an instruction or examples go into a prompt, and how a reply is judged when the user gives no judge."""

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from selfcond.engine.base import Engine
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.generation.prompts import check_system_role
from selfcond.generation.requests import RequestBuilder
from selfcond.generation.samples import Sample
from selfcond.model.anatomy import Tokenizer
from selfcond.perplexity import read_perplexities
from selfcond.steering.examples import Exchange
from selfcond.steering.judges import BuiltInJudge, Judge, WordJudge
from selfcond.steering.measures import Reword

NEUTRAL = "You are a helpful assistant."
# The mere tone of an order changes the replies, even if the model ignores what the order says.
EMPTY_ORDER = "Follow the rules below in every reply."
MIN_ODDS = 10  # With no judge, a reply counts if the instruction makes it this many times likelier.
JUDGED_TOKENS = 64  # The odds are those of a reply's start, because they grow with the length of any text.
SHOTS = 3  # The prompted column shows the model so many of a user's examples.
_FORBIDS = re.compile(r"\b(never|avoid|do not|don['’]t|without)\b(.*)", re.IGNORECASE)


def with_instruction(tokenizer: Tokenizer, instruction: str) -> Reword:
    """Return what adds the system prompt. With no system role, it goes before the user's message."""
    try:
        check_system_role(tokenizer, {})
    except SelfcondError:
        return lambda prompt: f"{instruction}\n\n{prompt}"
    return lambda prompt: [{"role": "system", "content": instruction}, {"role": "user", "content": prompt}]


def with_examples(exchanges: Sequence[Exchange]) -> Reword:
    """Return what puts the first few examples before a message, as earlier turns of the chat."""
    turns = [
        message
        for messages, reply in exchanges[:SHOTS]
        for message in (messages[-1], {"role": "assistant", "content": reply})
    ]
    return lambda prompt: [*turns, {"role": "user", "content": prompt}]


def ended(builder: RequestBuilder, prompt: Sequence[int], reply: Sequence[int], is_cut: bool) -> list[int]:
    """Return the reply. Unless it was cut, it gets the stop token with which the template ends a turn."""
    used = [token for token in prompt if token in builder.stop_tokens]
    stops = used[-1:] or sorted(builder.stop_tokens)[:1]
    return [*reply, *([] if is_cut else stops)]


def warn_if_forbidden(instruction: str, judge: Judge | None) -> None:
    found = _FORBIDS.search(instruction)
    if found and isinstance(judge, WordJudge) and judge.matcher.holds(found[2]):
        message = "the instruction seems to forbid words that the judge rewards; add --suppress to avoid them"
        warnings.warn(message, SelfcondWarning, stacklevel=4)


class LikelihoodJudge(BuiltInJudge):
    """Gives 1 to a reply that is much likelier under the instruction than under a neutral system prompt.

    This shows that a reply resembles those under the instruction. It cannot show that the reply obeys it.
    """

    description = f"whether the instruction makes them {MIN_ODDS} times likelier than a neutral prompt does"

    def __init__(self, model: torch.nn.Module, tokenizer: Tokenizer, instruction: str) -> None:
        self.model, self.builder = model, RequestBuilder(model, tokenizer)
        self.instruction = instruction

    def rate(self, samples: Sequence[Sample], engine: Engine | None, control: str = NEUTRAL) -> np.ndarray:
        return (self.log_odds(samples, engine, control) >= math.log(MIN_ODDS)).astype(float)

    def log_odds(
        self, samples: Sequence[Sample], engine: Engine | None, control: str = NEUTRAL
    ) -> np.ndarray:
        """Return, for each reply, log p(reply | instruction) - log p(reply | control)."""
        rewordings = [with_instruction(self.builder.tokenizer, text) for text in (self.instruction, control)]
        prompts = [[self.builder.encode(reword(s.prompt), True) for s in samples] for reword in rewordings]
        room = min(JUDGED_TOKENS, self.builder.limit - max(len(prompt) for own in prompts for prompt in own))
        replies = [ended(self.builder, s.prompt_ids, s.ids, s.is_cut)[:room] for s in samples]
        running: AbstractContextManager[Runner] = (
            engine.plain() if engine else Runner(self.model, "perplexities")
        )
        with running as runner:
            instructed, controlled = (
                read_perplexities(
                    runner, [[*p, *r] for p, r in zip(own, replies, strict=True)], list(map(len, own)), None
                )
                for own in prompts
            )
        return np.log(controlled / instructed) * list(map(len, replies))
