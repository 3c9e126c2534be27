"""Generates texts for the same prompts under several conditions, in one batched run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from selfcond.conditions.condition import Condition
from selfcond.engine.base import Engine
from selfcond.engine.request import Request
from selfcond.generation.generate import complete, run_to_end
from selfcond.generation.prompts import Prompt
from selfcond.generation.requests import RequestBuilder
from selfcond.model.anatomy import Tokenizer
from selfcond.sampling import Sampling


@dataclass(frozen=True)
class Sample:
    prompt: str  # It is empty if the prompt was a list of messages or of token ids.
    text: str  # the continuation or reply, with any reasoning
    prompt_ids: Sequence[int]
    ids: Sequence[int]
    is_cut: bool = False  # whether the limit on new tokens ended it
    answer: str | None = None  # If the model wrote out its reasoning, this is the text without that.

    @property
    def is_empty(self) -> bool:
        return not self.text.strip()

    @property
    def repetition(self) -> float:
        """The fraction of its bigrams that repeat an earlier bigram."""
        pairs = list(pairwise(self.ids))
        return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def generate_samples(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    conditions: Sequence[Condition | None],
    prompts: Sequence[Prompt],
    *,
    chat: bool,
    max_new_tokens: int,
    sampling: Sampling,
    seed: int = 0,
    progress: bool | None = False,
    engine: Engine | None = None,
) -> list[list[Sample]]:
    """Return samples [conditions][prompts]. Prompt i is sampled with seed + i under every condition."""
    builder = RequestBuilder(model, tokenizer)
    encoded = [builder.encode(prompt, chat) for prompt in prompts]
    texts = [prompt if isinstance(prompt, str) else "" for prompt in prompts]
    groups = [builder.requests(encoded, max_new_tokens, c, sampling, seed, chat) for c in conditions]
    requests = [request for group in groups for request in group]
    if engine is None:
        complete(model, requests, progress=progress)
    else:
        run_to_end(engine, requests, progress)

    def sample(prompt: str, request: Request) -> Sample:
        done = builder.completion(request)
        answer = done.text if done.reasoning else None
        return Sample(prompt, done.written, request.prompt, request.tokens, done.finish == "length", answer)

    return [list(map(sample, texts, group)) for group in groups]
