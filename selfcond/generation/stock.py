"""The engine for architectures that the decode loop cannot serve: `model.generate` with our sampler."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from selfcond.conditions.condition import Condition
from selfcond.conditions.conditioned import Conditioning
from selfcond.conditions.fit import Fit
from selfcond.generation.engine import Engine
from selfcond.generation.request import Request
from selfcond.model.anatomy import input_device
from selfcond.model.patching import inference, patch
from selfcond.model.runner import Runner


class StockEngine(Engine):
    """A step runs requests to their end. Their prompts have one length, so no model meets padding."""

    def __init__(self, runner: Runner, fit: Fit, max_rows: int, backend: str | None) -> None:
        super().__init__(runner, fit, max_rows)
        self.backend = backend

    def step(self) -> list[Request]:
        requests = [r for r in self.waiting if len(r.prompt) == len(self.waiting[0].prompt)][: self.max_rows]
        if not requests:
            return []
        for request in requests:
            self.waiting.remove(request)

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            tokens = self.sampler.draw(logits, requests)
            for request, token in zip(requests, tokens.tolist(), strict=True):
                if not request.finish:
                    request.accept(token)
            return torch.zeros_like(logits).scatter_(1, tokens.clamp(min=0)[:, None], 1.0)

        def finished(ids: Tensor, scores: Any, **_: Any) -> Tensor:
            return torch.tensor([request.finish is not None for request in requests], device=ids.device)

        model: Any = self.model
        ids = torch.tensor([list(request.prompt) for request in requests], device=input_device(model))
        conditions = list(map(_placed, requests))
        with ExitStack() as stack, inference(model):
            patch(stack, model, "generation_config", GenerationConfig())  # the sampler has its rules
            Conditioning(stack, model, conditions, self.backend, None)
            model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(request.max_new_tokens for request in requests),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
        return requests


def _placed(request: Request) -> Condition | None:
    """A stock call is not told which of its rows are chats."""
    condition = request.condition
    is_open = condition is not None and condition.positions is None and request.chat
    return replace(condition, positions="reply") if condition and is_open else condition
