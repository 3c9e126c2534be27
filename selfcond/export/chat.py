"""Whether a chat model still replies once its template's own tokens are forced too."""

import torch

from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.generation.request import Sampling
from selfcond.model.anatomy import Tokenizer
from selfcond.steering.prompts import MESSAGES
from selfcond.steering.samples import Sample, draw_samples

PROMPTS = MESSAGES[:12]
REPLY_TOKENS = 24
SAMPLING = Sampling(temperature=0.7, top_k=10)
LOOPING = 0.4  # a reply with more repetition than this
MOST_BROKEN = 1  # more than the plain model's


def check_chat(model: torch.nn.Module, tokenizer: Tokenizer, condition: Condition) -> None:
    if not len(condition):
        return
    plain, forced = draw_samples(
        model,
        tokenizer,
        [None, condition.with_positions("all")],
        PROMPTS,
        chat=True,
        max_new_tokens=REPLY_TOKENS,
        sampling=SAMPLING,
    )
    if _broken(forced) > _broken(plain) + MOST_BROKEN:
        raise SelfcondError(
            f"folding forces the chat template's tokens too, and that breaks chat: {_broken(forced)} of "
            f"{len(forced)} trial replies were empty or looped, against {_broken(plain)} from the plain "
            "model; lower k, or pass --plain-completion (plain_completion=True) if the export is not for chat"
        )


def _broken(replies: list[Sample]) -> int:
    return sum(reply.is_empty or reply.repetition > LOOPING for reply in replies)
