"""The log-probabilities of a prompt's own tokens, from the pass that reads it."""

import numpy as np
import torch
from torch import Tensor

from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.generation.logprobs import log_softmax, pick_logprobs
from selfcond.generation.request import Request

ROWS = 256  # of logits that are in fp32 at one time


def check_echo(request: Request) -> None:
    if request.sampling.echo and request.condition:
        check_scorable(request.condition, request.chat)


def check_scorable(condition: Condition, chat: bool) -> None:
    """Refuse to score a text under a condition whose positions depend on where the prompt ends.

    A text that is scored with `echo` is all prompt. A `reply` condition would force none of it, and a limited
    one all of it, so the numbers would not be those of the model as it generates.
    """
    parts = condition.parts or [condition]
    if any(len(part) and part.forced(3, chat) != part.forced(4, chat) for part in parts):
        raise SelfcondError(
            "echo cannot score a text under a condition that forces only the reply, the prompt or some "
            'tokens, because nothing says where the reply starts; give the condition positions="all" and no '
            "forced_tokens, or call selfcond.perplexities with first_scored"
        )


def unscored(request: Request, read: int) -> range:
    """The positions, among the first `read`, whose logits the request still needs for its prompt."""
    end = min(read, len(request.prompt) - 1) if request.sampling.echo else 0
    return range(len(request.prompt_logprobs), end)


def score_prompt(request: Request, logits: Tensor) -> None:
    """From the logits [positions, vocabulary] at the first positions that are unscored."""
    for part in logits.split(ROWS) if len(logits) else ():
        first = len(request.prompt_logprobs) + 1
        # A few models read tokens that they cannot write.
        ids = np.array(request.prompt[first : first + len(part)], np.int64)
        tokens = torch.from_numpy(ids.clip(max=part.shape[1] - 1)).to(part.device, non_blocking=True)
        found = pick_logprobs(log_softmax(part), tokens, [request.sampling.top_logprobs] * len(part))
        request.prompt_logprobs += [
            own if own.token == token else own._replace(token=token, logprob=-np.inf)
            for own, token in zip(found, ids.tolist(), strict=True)
        ]
