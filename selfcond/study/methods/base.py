"""The interface of a steering method, self-conditioning as one, and the decode loop of the baselines."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from selfcond.conditions.condition import Condition
from selfcond.conditions.conditioned import Conditioning
from selfcond.engine.base import check_prompt
from selfcond.engine.request import Request
from selfcond.engine.runner import Runner
from selfcond.engine.sampler import Sampler
from selfcond.errors import SelfcondError
from selfcond.experts.table import Experts
from selfcond.generation.generate import complete
from selfcond.model.anatomy import Tokenizer, input_device, text_config, unwrap
from selfcond.model.patching import inference
from selfcond.model.private_api import is_stateful

Tokens = Sequence[int]
# A strength is k, λ or a step size. Self-conditioning also takes (k, a blending strength from 0 to 1).
Strength = float | tuple[int, float]


class Method(ABC):
    """Steers one model toward one concept, with a strength for each row. Strength 0 is the plain model."""

    report = ""  # A note for the user on how the method was built.

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = unwrap(model)

    @property
    @abstractmethod
    def fingerprint(self) -> object:
        """A JSON value that holds whatever decides the results, besides the model and a call's arguments."""

    @abstractmethod
    def logits(self, prompts: Sequence[Tokens], strengths: Sequence[Strength], tail: Tokens = ()) -> Tensor:
        """Return the steered logits after each prompt and then after each token of `tail`.

        The shape is [rows, 1 + len(tail), vocabulary].
        """

    @abstractmethod
    def complete(self, requests: Sequence[Request], strengths: Sequence[Strength]) -> None:
        """Run one batch of requests to their end."""


def last_logits(model: PreTrainedModel, count: int, **inputs: Any) -> Tensor:
    """Return the logits of the last `count` positions, as fp32 [rows, count, vocabulary]."""
    if "logits_to_keep" in _forward_arguments(model):
        inputs["logits_to_keep"] = count
    return model(**inputs, return_dict=True).logits[:, -count:].float()


def _forward_arguments(model: PreTrainedModel) -> set[str]:
    return set(inspect.signature(type(model).forward).parameters)


def word_tokens(tokenizer: Tokenizer, word: str) -> tuple[int, ...]:
    """Return the tokens that `word` has after a space inside a text, which can differ from those alone."""
    before, whole = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in ("a", f"a {word}"))
    tokens = tuple(whole[len(before) :])
    if not tokens or (tokenizer.unk_token_id in tokens and tokenizer.unk_token not in word):
        raise SelfcondError(f"the model's tokenizer has no tokens for {word!r}; use another word")
    return tokens


def not_finite() -> SelfcondError:
    return SelfcondError("the logits are not finite; lower the strength, or use bf16 or fp32 instead of fp16")


class Plain(Method):
    """The model with no steering. Subclasses override `condition`."""

    @property
    def fingerprint(self) -> object:
        return "plain"

    def condition(self, strength: Strength) -> Condition | None:
        return None

    def logits(self, prompts: Sequence[Tokens], strengths: Sequence[Strength], tail: Tokens = ()) -> Tensor:
        conditions, parts = self._conditions(strengths), []
        with Runner(self.model, "parity") as runner:
            # Adjacent prompts of the same length share a pass, so no model sees padding.
            for _, group in groupby(range(len(prompts)), lambda row: len(prompts[row])):
                rows = list(group)
                ids = torch.tensor([[*prompts[row], *tail] for row in rows], device=runner.device)
                with ExitStack() as stack, inference(self.model):
                    live = Conditioning(stack, self.model, [conditions[row] for row in rows], None, None)
                    live.start_reply(len(prompts[rows[0]]))
                    parts.append(last_logits(self.model, 1 + len(tail), input_ids=ids, use_cache=False))
        return torch.cat(parts)

    def complete(self, requests: Sequence[Request], strengths: Sequence[Strength]) -> None:
        for request, condition in zip(requests, self._conditions(strengths), strict=True):
            request.condition = condition
        complete(self.model, requests, max_rows=len(requests))

    def _conditions(self, strengths: Sequence[Strength]) -> list[Condition | None]:
        distinct = {strength: self.condition(strength) for strength in set(strengths)}
        return [distinct[strength] for strength in strengths]


class SelfConditioning(Plain):
    """Forces the top k experts at `positions`, for any k up to `largest_k`."""

    def __init__(
        self, model: torch.nn.Module, experts: Experts, value: str, largest_k: int, positions: str = "all"
    ) -> None:
        super().__init__(model)
        self.experts, self.value, self.largest_k, self.positions = experts, value, largest_k, positions

    @cached_property
    def fingerprint(self) -> object:
        rows = self.experts.table.select(["layer", "unit", self.value]).slice(0, self.largest_k)
        name = "selfcond" if self.positions == "all" else f"selfcond, {self.positions}"
        return [name, xxhash.xxh3_128_hexdigest(repr(rows.to_pydict()).encode())]

    def condition(self, strength: Strength) -> Condition:
        k, share = strength if isinstance(strength, tuple) else (int(strength), 1.0)
        return self.experts.top(k, self.value, strength=share, positions=self.positions)


def cache_argument(model: PreTrainedModel) -> str:
    """Return the name of the model's key/value cache argument, which depends on transformers' version."""
    names = sorted(_forward_arguments(model) & {"cache", "past_key_values"})
    kinds = set(getattr(text_config(model), "layer_types", None) or ())
    if not names or is_stateful(model) or kinds - {"full_attention", "sliding_attention"}:
        raise SelfcondError(
            f"FUDGE and PPLM need a plain key/value cache, which {type(model).__name__} lacks; use only the "
            "method selfcond"
        )
    return names[0]


class GrowingTexts:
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
        """Run the uncached columns before `end`, and return the logits [rows, vocabulary] after the last."""
        first, mask = cache.get_seq_length(), self.mask[:, :end]
        inputs = {"input_ids": self.ids[:, first:end], "attention_mask": mask, self._cache_argument: cache}
        if "position_ids" in _forward_arguments(self.model):
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, first:]
        return last_logits(self.model, 1, use_cache=True, **inputs)[:, 0]


class Stepwise(Method):
    """A method that computes each step's logits itself, as both baselines do."""

    fast_linears = True  # Use the runner's fast linears, which pass no gradients.

    @abstractmethod
    def steps(self, batch: GrowingTexts, strengths: Tensor) -> Iterator[Tensor]:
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
        for request in requests:  # A finished row stays in the batch until the last row ends.
            check_prompt(self.model, Request(request.prompt, longest))
        with self._running([request.prompt for request in requests], strengths) as (batch, steps):
            while not all(request.finish for request in requests):
                tokens = sampler.sample(next(steps).clone(), requests)
                for request, token in zip(requests, tokens.tolist(), strict=True):
                    if not request.finish:
                        request.accept(token)
                if any(request.finish == "error" for request in requests):
                    raise not_finite()
                batch.append(tokens.clamp(min=0))

    @contextmanager
    def _running(
        self, prompts: Sequence[Tokens], strengths: Sequence[Strength]
    ) -> Iterator[tuple[GrowingTexts, Iterator[Tensor]]]:
        device = input_device(self.model)
        with (
            Runner(self.model, type(self).__name__, fast_linears=self.fast_linears) as runner,
            torch.inference_mode(False),  # PPLM takes gradients
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            self.prepare(runner.stack)
            batch = GrowingTexts(self.model, prompts)
            yield batch, self.steps(batch, torch.tensor(strengths, dtype=torch.float32, device=device))
