"""The decode loop of the baselines, which choose each token with more than one pass of the model."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from selfcond.errors import SelfcondError
from selfcond.generation.engine import check_prompt
from selfcond.generation.request import Request
from selfcond.generation.sampler import Sampler
from selfcond.model.anatomy import input_device, text_config
from selfcond.model.runner import Runner
from selfcond.study.methods.base import Method, Strength, Tokens, arguments, last_logits, not_finite


def cache_argument(model: PreTrainedModel) -> str:
    """The name under which the model takes a key/value cache, which depends on transformers' version."""
    names = sorted(arguments(model) & {"cache", "past_key_values"})
    kinds = set(getattr(text_config(model), "layer_types", None) or ())
    if not names or getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        raise SelfcondError(
            f"FUDGE and PPLM need a plain key/value cache, which {type(model).__name__} lacks; use only the "
            "method selfcond"
        )
    return names[0]


class Batch:
    """Texts that grow a token at a time, padded on the left."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Tokens]) -> None:
        self.model, self._cache_argument = model, cache_argument(model)
        width, device = max(map(len, prompts)), input_device(model)
        self.ids = torch.tensor([[0] * (width - len(ids)) + list(ids) for ids in prompts], device=device)
        self.mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]).to(device)

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens.to(self.ids.device)[:, None]], 1)
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)

    def logits(self, cache: DynamicCache, end: int | None = None) -> Tensor:
        """Add to `cache` the columns before `end` that it lacks; [rows, vocabulary] after the last."""
        first, mask = cache.get_seq_length(), self.mask[:, :end]
        inputs = {"input_ids": self.ids[:, first:end], "attention_mask": mask, self._cache_argument: cache}
        if "position_ids" in arguments(self.model):
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, first:]
        return last_logits(self.model, 1, use_cache=True, **inputs)[:, 0]


class Stepwise(Method):
    fast_linears = True  # those for inference alone

    @abstractmethod
    def steps(self, batch: Batch, strengths: Tensor) -> Iterator[Tensor]:
        """Yield logits [rows, vocabulary] without end. The caller appends a token to `batch` after each."""

    def prepare(self, stack: ExitStack) -> None:
        """Patch the model further, for as long as the method runs."""

    def logits(self, prompts: Sequence[Tokens], strengths: Sequence[Strength], tail: Tokens = ()) -> Tensor:
        with self._running(prompts, strengths) as (batch, steps):
            parts = [next(steps)]
            for token in tail:
                batch.append(torch.full((len(prompts),), token))
                parts.append(next(steps))
        return torch.stack(parts, 1)

    def complete(self, requests: Sequence[Request], strengths: Sequence[Strength]) -> None:
        sampler, longest = Sampler(self.model), max(request.max_new_tokens for request in requests)
        for request in requests:  # a row that has finished is carried along until the last has
            check_prompt(self.model, Request(request.prompt, longest))
        with self._running([request.prompt for request in requests], strengths) as (batch, steps):
            while not all(request.finish for request in requests):
                tokens = sampler.draw(next(steps).clone(), requests)
                for request, token in zip(requests, tokens.tolist(), strict=True):
                    if not request.finish:
                        request.accept(token)
                if any(request.finish == "error" for request in requests):
                    raise not_finite()
                batch.append(tokens.clamp(min=0))

    @contextmanager
    def _running(
        self, prompts: Sequence[Tokens], strengths: Sequence[Strength]
    ) -> Iterator[tuple[Batch, Iterator[Tensor]]]:
        device = input_device(self.model)
        with (
            Runner(self.model, type(self).__name__, fast_linears=self.fast_linears) as runner,
            torch.inference_mode(False),  # PPLM takes gradients
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            self.prepare(runner.stack)
            batch = Batch(self.model, prompts)
            yield batch, self.steps(batch, torch.tensor(strengths, dtype=torch.float32, device=device))
